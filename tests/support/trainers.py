"""Runs the trainers of transformers, TRL and Lightning, and reports what they did.

The tests call these functions directly for one process. As a script, this module runs a list of such calls
on two ranks, which are forked after the imports, since those take longer than the training.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch
import transformers

from dali_mm import Loader, RecipeError
from dali_mm.compat.trainer import TrainerMixin
from tests.support.batches import load
from tests.support.files import ROOT
from tests.support.models import mean_over_labels, tiny_model

LEARNING_RATE = 0.05
LOG_ROUNDING = 5e-5 if transformers.__version__.startswith("4.") else 0  # It logs four decimals.
ARGUMENTS = {
    "use_cpu": True,
    "optim": "sgd",
    "learning_rate": LEARNING_RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "num_train_epochs": 1,
    "save_strategy": "no",
    "logging_steps": 1,
    "logging_nan_inf_filter": False,
    "disable_tqdm": True,
}


class Trainer(TrainerMixin, transformers.Trainer):
    pass


class Gradients(transformers.TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.steps.append(flat_gradient(model))


def flat_gradient(model):
    return torch.cat(
        [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()]
    )


def plain_trainer(model, out, arguments, trainer_class=Trainer, **options):
    return trainer_class(model, transformers.TrainingArguments(out, **ARGUMENTS | arguments), **options)


def sft_trainer(model, out, arguments, **options):
    import trl

    from dali_mm.compat.trl import SFTTrainer

    processor = transformers.AutoProcessor.from_pretrained(model.config.name_or_path)
    processor.tokenizer.pad_token = "<|im_end|>"
    config = trl.SFTConfig(str(out), **ARGUMENTS | {"bf16": False} | arguments)
    return SFTTrainer(model, config, processing_class=processor, **options)


def run_trainer(recipe, out, arguments, build=plain_trainer, resume=None, steps_per_epoch=None, **options):
    """Evaluates on the recipe's held-out rows if the arguments ask for evaluation."""
    model, gradients, inputs = tiny_model(recipe["tokenizer"]), Gradients(), []

    def record(module, arguments):
        if module.training:
            inputs.append(arguments[0].tolist())

    model.get_input_embeddings().register_forward_pre_hook(record)
    with ExitStack() as stack:
        loader = stack.enter_context(Loader(recipe, device="cpu", steps_per_epoch=steps_per_epoch))
        if "eval_strategy" in arguments or "eval_on_start" in arguments:
            options["eval_dataset"] = stack.enter_context(Loader(recipe, device="cpu", mode="eval"))
        trainer = build(model, out, arguments, train_dataset=loader, callbacks=[gradients], **options)
        trainer.train(resume_from_checkpoint=resume and str(resume))
    return {"gradients": gradients.steps, "inputs": inputs, "log": trainer.state.log_history}


def logged(report, key):
    return [entry[key] for entry in report["log"] if key in entry]


def steps_by_hand(recipe, accumulation, world_size=1):
    """The batches of each optimizer step, of all ranks."""
    ranks = [load(recipe, rank=rank, world_size=world_size)[0] for rank in range(world_size)]
    return [
        [batch for batches in ranks for batch in batches[start : start + accumulation]]
        for start in range(0, len(ranks[0]), accumulation)
    ]


def assert_trained_on_the_mean_over_labels(report, recipe, steps, per_label=None):
    """Repeats the run in plain torch, and compares each step's loss and gradient."""
    model = tiny_model(recipe["tokenizer"]).train()
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    losses = logged(report, "loss") if "log" in report else [None] * len(steps)  # Lightning logs none.
    for batches, loss, gradient in zip(steps, losses, report["gradients"], strict=True):
        optimizer.zero_grad()
        expected = mean_over_labels(model, batches, per_label)
        expected.backward()
        assert loss is None or abs(loss - expected.item()) < 1e-4 * expected.item() + LOG_ROUNDING
        assert (gradient - flat_gradient(model)).norm() < 1e-4 * flat_gradient(model).norm()
        optimizer.step()


def fit_lightning(recipe, out, options, checkpoint=None, resume=None, steps_per_epoch=None, model=None):
    """Saves checkpoints as ``checkpoint`` says, and reports the rows of each epoch's batches."""
    import lightning
    import torchmetrics

    from dali_mm.compat.lightning import LoaderCallback

    report = {"batches": [], "val_loss": [], "gradients": [], "attributes": []}

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = (model or tiny_model(recipe["tokenizer"])).train()
            self.val_loss = torchmetrics.MeanMetric()

        def train_dataloader(self):
            return stack.enter_context(Loader(recipe, device="cpu", steps_per_epoch=steps_per_epoch))

        def val_dataloader(self):
            return stack.enter_context(Loader(recipe, device="cpu", mode="eval"))

        def training_step(self, batch):
            report["batches"].append((self.current_epoch, [sample[1:3] for sample in batch.samples]))
            report["attributes"].append((batch.is_filler, len(batch.fields)))
            return self.model(**batch).loss

        def on_before_optimizer_step(self, optimizer):
            report["gradients"].append(flat_gradient(self.model))

        def validation_step(self, batch):
            self.val_loss.update(self.model(**batch).loss, weight=(batch["labels"] != -100).sum())
            self.log("val_loss", self.val_loss, batch_size=1)

        def on_validation_end(self):
            if not self.trainer.sanity_checking:
                report["val_loss"].append(self.trainer.callback_metrics["val_loss"].item())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), LEARNING_RATE)

    callbacks = [LoaderCallback()]
    if checkpoint is not None:
        callbacks.append(
            lightning.pytorch.callbacks.ModelCheckpoint(out, "{step}", save_top_k=-1, **checkpoint)
        )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=callbacks,
        enable_checkpointing=checkpoint is not None,
        **quiet,
        **options,
    )
    with ExitStack() as stack:
        trainer.fit(module := Module(), ckpt_path=resume)
    return report | {"weights": module.model.state_dict()}


def train_sharded(recipe, wrapper):
    """Returns the whole gradient of all batches under DDP or FSDP2."""
    from torch.distributed.fsdp import fully_shard

    model = wrapped = tiny_model(recipe["tokenizer"]).train()
    if wrapper == "fsdp":
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        for layers in (module for module in model.modules() if isinstance(module, torch.nn.ModuleList)):
            for layer in layers:
                fully_shard(layer, mesh=mesh)
        fully_shard(model, mesh=mesh)
    else:
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    with Loader(recipe, device="cpu") as loader:
        for batch in loader:
            wrapped(**batch).loss.backward()
    if wrapper == "ddp":
        return flat_gradient(model)
    whole = [torch.zeros(p.shape) if p.grad is None else p.grad.full_tensor() for p in model.parameters()]
    return torch.cat([gradient.flatten() for gradient in whole])


def train_tensor_parallel(recipe, out, **arguments):
    """Returns the ids that ``Trainer`` gives a model that is split over both processes, or its refusal."""
    from transformers.distributed import DistributedConfig

    with patch.object(torch._C, "_get_accelerator", lambda: torch.device("cpu")):  # Of a CUDA build too.
        model = transformers.Qwen2VLForConditionalGeneration.from_pretrained(
            recipe["tokenizer"], distributed_config=DistributedConfig(tp_size=2)
        )
    inputs = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda module, given: inputs.append(given[0].tolist()) if module.training else None
    )
    with Loader(recipe, device="cpu", **arguments) as loader:
        with patch("accelerate.ParallelismConfig._validate_accelerator"):  # It asks for GPUs.
            trainer = plain_trainer(model, out, {}, train_dataset=loader)
        try:
            trainer.train()
        except RecipeError as error:
            return {"error": str(error)}
    return {"inputs": inputs, "log": trainer.state.log_history}


def on_two_ranks(folder, calls):
    """``calls`` maps a name to a function of this module and its arguments. Returns both ranks' reports."""
    (folder / "calls.json").write_text(json.dumps(calls, default=str))
    subprocess.run([sys.executable, "-m", __name__, folder], cwd=ROOT, check=True, timeout=280)
    reports = [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]
    return {name: [report[name] for report in reports] for name in calls}


def run_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # Only read: the ranks meet through a file.
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    reports = {}
    for name, (function, arguments) in json.loads((folder / "calls.json").read_text()).items():
        if "build" in arguments:
            arguments["build"] = globals()[arguments["build"]]
        reports[name] = globals()[function](**arguments)
    torch.save(reports, folder / f"rank{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    for module in ("dali_mm.compat.lightning", "dali_mm.compat.trl"):
        import_module(module)
    torch.multiprocessing.start_processes(run_rank, (Path(sys.argv[1]),), nprocs=2, start_method="fork")
