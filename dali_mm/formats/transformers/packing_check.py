"""Proves, with the model that is about to be trained, that the samples of a packed sequence stay apart.

The trial batches are tiny and the same on every rank, so a sharded model runs equally often on all of them.
"""

import logging
from collections.abc import Callable
from contextlib import nullcontext

import torch

from dali_mm.core.batch import Batch
from dali_mm.core.format import Format
from dali_mm.errors import RecipeError
from dali_mm.formats.transformers.format import TRIAL_TOKENS, Transformers
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.text.tokenizer import load_tokenizer
from dali_mm.util.overriding import evaluating

_LEAD = TRIAL_TOKENS // 2
# The pictures stand in different places, since Gemma gives every sample the first one's mask for pictures.
_FIRST = "The harbour was quiet that morning, and three small boats lay beside the old stone wall.", _LEAD
_OTHER_FIRST = "To bake the bread, first mix flour with warm water, then add salt and wait for an hour.", 1
_LAST = "It is what we were talking about just now, so please say once more what it was made of.", _LEAD

_MAX_LEAK = {False: 0.001, True: 0.05}
"""How far a sample's logits may move when the sample before it changes, by whether the model has 16 bits.

It is a share of how far they move when its own text changes. Most models show exactly 0, but one with experts
rounds differently when other tokens change their experts.
"""
_MAX_DIFFERENCE_FROM_ALONE = 0.25
"""The same for a sample that is run alone. Other lengths take other kernels, so this finds only gross
faults."""


def is_packed_for_transformers(format_: Format) -> bool:
    """Returns whether the format packs several samples into one sequence for a model of transformers."""
    return isinstance(format_, Transformers) and format_.capacity.is_packed


def packed_if_proven(recipe: ResolvedRecipe, model: torch.nn.Module) -> ResolvedRecipe:
    """Returns the recipe with packed batches if the model keeps their samples apart, and else padded ones.

    A recipe that names its strategy keeps it, and is refused if the model fails the proof.
    """
    if recipe.format.name != "transformers":
        raise RecipeError(f"model: only format 'transformers' has a use for it, not {recipe.format.name!r}")
    if recipe.packing.strategy == "padded" or dict(recipe.format).get("generate"):
        return recipe

    def with_strategy(strategy: str) -> ResolvedRecipe:
        return recipe.model_copy(update={"packing": recipe.packing.model_copy(update={"strategy": strategy})})

    packed, device = with_strategy(recipe.packing.strategy), next(model.parameters()).device
    try:
        format_ = Transformers(packed, load_tokenizer(recipe.tokenizer, recipe.folder))
        require_samples_apart(format_, device, model, lambda batch: model(**batch)["logits"])
    except RecipeError as error:
        if "strategy" in recipe.packing.model_fields_set:
            raise
        logging.getLogger("dali_mm").warning("the batches are padded, since %s", error)
        return with_strategy("padded")
    return packed.model_copy(update={"is_packing_proven": True})


def require_samples_apart(
    format_: Format, device: torch.device, model: torch.nn.Module, logits_of: Callable[[Batch], torch.Tensor]
) -> None:
    """Raises ``RecipeError`` if the logits of a packed sample depend on the sample before it.

    ``logits_of`` runs the model on a batch without labels.
    """
    assert isinstance(format_, Transformers)

    length = format_.trial_entries([_LAST], device)["input_ids"].shape[1]
    of_text = [*range(-length, _LEAD - length), *range(_LEAD - TRIAL_TOKENS, 0)]

    def last_logits(*samples: tuple[str, int]) -> torch.Tensor:
        batch = Batch(format_.trial_entries(samples, device))
        del batch["labels"]
        return logits_of(batch)[:, of_text]

    # A compiled model would be compiled again for these shapes.
    uncompiled = getattr(torch.compiler, "set_stance", lambda stance: nullcontext())
    try:
        with evaluating(model), torch.no_grad(), uncompiled("force_eager"):
            packed, beside_other = last_logits(_FIRST, _LAST), last_logits(_OTHER_FIRST, _LAST)
            alone, first = last_logits(_LAST), last_logits(_FIRST)
    except Exception as error:
        raise RecipeError(
            f"packing: the model cannot be checked for leaks between packed samples, because a trial batch "
            f"raised {error!r:.300}. If model(**batch) is not how it is run, give the adapter a `logits_of`. "
            "Otherwise set packing.strategy: padded"
        ) from error
    is_half = packed.element_size() < 4 or any(weight.element_size() < 4 for weight in model.parameters())
    scale = _distance(alone, first)
    leak, difference = _distance(packed, beside_other), _distance(packed, alone)
    if not leak <= _MAX_LEAK[is_half] * scale:
        cause = f"a sample's logits move by {leak:.3g} when the sample before it changes"
    elif not difference <= _MAX_DIFFERENCE_FROM_ALONE * scale:
        cause = f"a packed sample's logits are {difference:.3g} away from those that it has alone"
    else:
        return
    raise RecipeError(
        f"packing: this model does not keep packed samples apart: {cause}, where another text moves them by "
        f"{scale:.3g}. Prompt and prefix tuning, linear attention, Gemma's masks for pictures, and code that "
        "drops position_ids or use_cache all have this effect. Set packing.strategy: padded"
    )


def _distance(one: torch.Tensor, other: torch.Tensor) -> float:
    """Returns the root of the mean squared difference. Logits that both tensors mask do not count."""
    return float(torch.where(one == other, 0, one.float() - other.float()).square().mean().sqrt())
