"""The adapters prove with the real model that packed samples stay apart."""

from functools import partial

import pytest
import torch
import transformers

from dali_mm import Loader, RecipeError
from dali_mm.formats.transformers.packing_check import require_samples_apart
from tests.support.families import MODELS, write_model
from tests.support.files import llava
from tests.support.flash import use_flash_stand_in
from tests.support.models import HAS_NEW_TRANSFORMERS, packed_recipe, tiny_model
from tests.support.trainers import Trainer, fit_lightning, plain_trainer

ROWS = [llava("?" * row, "Yes.") for row in range(1, 6)]
LEAK = "does not keep packed samples apart"


def logits(model, batch, **changes):
    return model(**batch.to(model.dtype) | changes).logits


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("qwen3_5", "qwen4", "gemma3")])
def test_every_packed_family_passes_and_a_cache_fails(tmp_path, name):
    folder = write_model(tmp_path, name)
    if not HAS_NEW_TRANSFORMERS and name in ("glm4v", "glm46v", "llava_onevision"):
        pytest.skip("only its fused family packs, which needs transformers 5.27")
    if name == "mistral3" and transformers.__version__.startswith("4."):
        pytest.skip("its vision tower fails under FlashAttention with any batch")
    proof = {} if HAS_NEW_TRANSFORMERS else {"model": tiny_model(folder)}
    with Loader(packed_recipe(ROWS, folder, packing={"rows": 2}), device="cpu", **proof) as loader:
        assert loader._schedule.format.capacity.is_packed
        for dtype in (torch.float32, torch.bfloat16):
            model = tiny_model(folder).to(dtype).train()
            require_samples_apart(loader._schedule.format, loader.device, model, partial(logits, model))
            with use_flash_stand_in(model):
                require_samples_apart(loader._schedule.format, loader.device, model, partial(logits, model))
            with pytest.raises(RecipeError, match=LEAK):
                require_samples_apart(
                    loader._schedule.format, loader.device, model, partial(logits, model, use_cache=True)
                )
            assert model.training


def with_adapter(model, kind):
    peft = pytest.importorskip("peft")
    if kind == "lora":
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
    return peft.get_peft_model(model, peft.PromptTuningConfig(num_virtual_tokens=4, task_type="CAUSAL_LM"))


def by_trainer(recipe, out, model, **options):
    with Loader(recipe, device="cpu") as loader:
        plain_trainer(model, out, {"max_steps": 1}, train_dataset=loader, **options).train()


def by_lightning(recipe, out, model):
    pytest.importorskip("lightning")
    fit_lightning(recipe, out, {"max_steps": 1, "limit_val_batches": 0}, model=model)


@pytest.mark.parametrize("train", [by_trainer, by_lightning])
def test_prompt_tuning_is_refused_unless_batches_are_padded_and_lora_trains(tmp_path, train):
    folder = write_model(tmp_path, "llava")
    recipe = packed_recipe(ROWS, folder, packing={"strategy": "tight"})
    with pytest.raises(RecipeError, match=f"{LEAK}.*packing.strategy: padded"):
        train(recipe, tmp_path, with_adapter(tiny_model(folder), "prompt"))
    for kind, packing in {"prompt": {"strategy": "padded"}, "lora": {"strategy": "tight"}}.items():
        model = with_adapter(tiny_model(folder), kind)
        before = [weight.clone() for weight in model.parameters()]
        train(recipe | {"packing": packing}, tmp_path, model)
        assert not all(map(torch.equal, before, model.parameters()))


def test_a_model_that_is_called_in_another_way_is_checked_through_logits_of(tmp_path, checkpoints):
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = tiny_model(checkpoints["qwen2_vl"])

        def forward(self, batch):
            return self.inner(**batch)

    class Own(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(inputs).loss

    class Checked(Own):
        def logits_of(self, model, batch):
            return model(batch).logits

    recipe = packed_recipe(ROWS, checkpoints["qwen2_vl"])
    with pytest.raises(RecipeError, match=r"cannot be checked.*logits_of"):
        by_trainer(recipe, tmp_path, Wrapper(), trainer_class=Own)
    by_trainer(recipe, tmp_path, Wrapper(), trainer_class=Checked)
