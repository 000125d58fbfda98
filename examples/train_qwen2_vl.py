"""Trains a tiny random Qwen2-VL under transformers.Trainer. Run it again, and it resumes.

make demo
.venv/bin/python examples/train_qwen2_vl.py          # or: .venv/bin/torchrun --nproc-per-node 2 ...
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers

from dali_mm import Loader
from dali_mm.compat.trainer import TrainerMixin
from dali_mm.testing import assert_no_leakage


class Trainer(TrainerMixin, transformers.Trainer):
    pass


def tiny_model(tokenizer: Any) -> transformers.PreTrainedModel:
    """For real work, use `from_pretrained` instead, and name that checkpoint as the recipe's tokenizer."""
    text = {"vocab_size": tokenizer.vocab_size, "bos_token_id": None, "eos_token_id": None}
    text |= {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2VLConfig(
        text_config=text,
        vision_config={"depth": 1, "embed_dim": 32, "num_heads": 2, "hidden_size": 64},
        vision_start_token_id=tokenizer.specials["<|vision_start|>"],
        vision_end_token_id=tokenizer.specials["<|vision_end|>"],
        image_token_id=tokenizer.specials["<|image_pad|>"],
        video_token_id=tokenizer.specials["<|video_pad|>"],
    )
    return transformers.Qwen2VLForConditionalGeneration(config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("dali-mm-demo"))
    parser.add_argument("--out", type=Path, default=Path("runs/qwen2_vl"))
    options = parser.parse_args()

    # First, since under torchrun it starts the process group, over which the loader agrees its length.
    arguments = transformers.TrainingArguments(
        options.out,
        num_train_epochs=1,
        learning_rate=5e-3,
        logging_steps=1,
        save_steps=10,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    )
    recipe = {
        "tokenizer": "bytes",
        "format": "transformers",
        "epochs": 4,
        "packing": {"max_tokens": 1024},
        "images": {"max_pixels": 12544},
        "sources": [{"kind": "conversations", "path": options.data / "conversations.json"}],
    }
    with Loader(recipe) as loader:
        transformers.set_seed(0)
        model = tiny_model(loader.tokenizer)
        assert_no_leakage(model, loader)
        whole = [state.parent for state in options.out.glob("checkpoint-*/trainer_state.json")]
        latest = max(whole, key=lambda folder: int(folder.name.split("-")[1]), default=None)
        Trainer(model, arguments, train_dataset=loader).train(latest and str(latest))


if __name__ == "__main__":
    main()
