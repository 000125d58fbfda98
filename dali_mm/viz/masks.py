"""Computes the attention mask of a sequence, for drawing."""

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.readback import Integers, SequenceReadback, as_array


def allowed_attention(sequence: SequenceReadback, tokens: Integers) -> NDArray[np.bool_]:
    """Returns a [queries, keys] mask that is true where attention is allowed.

    ``tokens`` holds the indexes of the tokens to include, as both queries and keys.
    """
    samples, blocks = sequence.samples[tokens], sequence.blocks[tokens]
    allowed = (tokens[:, None] >= tokens) | ((blocks[:, None] == blocks) & (blocks > 0))
    for sample_index, mask in enumerate(sequence.dense_masks):
        in_sample = np.flatnonzero(samples == sample_index)
        offsets = tokens[in_sample] - np.argmax(sequence.samples == sample_index)
        allowed[np.ix_(in_sample, in_sample)] = as_array(mask[offsets][:, offsets]) == 0
    return np.asarray(allowed & (samples[:, None] == samples) & (samples >= 0))
