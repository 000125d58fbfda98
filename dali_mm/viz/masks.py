"""Works out which tokens of a sequence may attend to which."""

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.readback import Integers, SequenceReadback, as_array


def allowed_attention(sequence: SequenceReadback, tokens: Integers) -> NDArray[np.bool_]:
    """Returns [queries, keys] among the tokens with those indexes."""
    samples, blocks = sequence.samples[tokens], sequence.blocks[tokens]
    allowed = (tokens[:, None] >= tokens) | ((blocks[:, None] == blocks) & (blocks > 0))
    for number, mask in enumerate(sequence.dense_masks):
        of_sample = np.flatnonzero(samples == number)
        inside = tokens[of_sample] - np.argmax(sequence.samples == number)
        allowed[np.ix_(of_sample, of_sample)] = as_array(mask[inside][:, inside]) == 0
    return np.asarray(allowed & (samples[:, None] == samples) & (samples >= 0))
