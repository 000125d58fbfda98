"""Chooses the keys of a recipe that fine-tunes a model of transformers, for ``dali-mm init --model``."""

import os
from typing import Any

import numpy as np

from dali_mm.errors import RecipeError
from dali_mm.formats.transformers.model_files import ModelFiles
from dali_mm.inspection.proposal import Proposal
from dali_mm.inspection.rehearsal import opened_proposal, sampled_items
from dali_mm.recipe.sections import MAX_TOKENS

_MIN_TOKENS, _USUAL_CONTEXT = 2048, 32768
_FITTING_SHARE = 0.98


def settings_for_model(model: str, proposals: list[Proposal]) -> dict[str, Any]:
    """Returns the recipe's ``tokenizer`` and ``packing``, and puts the conversations first, in their format.

    A sequence is long enough for nearly all sampled rows, but no longer than the model's context.
    """
    conversations = [proposal for proposal in proposals if proposal.source["kind"] == "conversations"]
    if not conversations:
        kinds = ", ".join(sorted({proposal.source["kind"] for proposal in proposals}))
        raise RecipeError(
            f"--model: a model of transformers trains on conversations, but the data is {kinds}"
        )
    proposals.sort(key=lambda proposal: proposal.source["kind"] != "conversations")
    if os.path.isdir(os.path.expanduser(model)):
        model = os.path.abspath(os.path.expanduser(model))
    lengths = [_MIN_TOKENS]
    for proposal in conversations:
        proposal.format = {"name": "transformers"}
        if not proposal.is_ready:
            continue
        unlimited = {"max_tokens": MAX_TOKENS, "max_sample_tokens": MAX_TOKENS}
        schedule = opened_proposal(proposal, {"tokenizer": model, "packing": unlimited})
        if tokens := [item.tokens for item in sampled_items(schedule)]:
            lengths.append(int(np.quantile(tokens, _FITTING_SHARE, method="higher")))
        else:
            proposal.doubts.append(f"{model} can use none of the rows that were tried; `check` says why")
            proposal.is_ready = False
    context = ModelFiles.read(model).context_tokens or _USUAL_CONTEXT
    max_tokens = min(1 << (max(lengths) - 1).bit_length(), context)
    return {"tokenizer": model, "packing": {"max_tokens": max_tokens}}
