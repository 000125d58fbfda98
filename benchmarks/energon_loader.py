"""Megatron-Energon with the transforms of ``torch_loader``.

It streams samples whole, so a sample is a run of a scene's frames, still encoded, and gives one pack.
"""

import json
import random
from pathlib import Path

import cv2
import numpy as np
import webdataset
from megatron import energon
from megatron.energon.flavors import BaseWebdatasetFactory

from benchmarks import torch_loader
from benchmarks.measuring import keep_pages

RUN = 12


def write_shards(scenes: list[list[torch_loader.Posed]], folder: Path) -> None:
    folder.mkdir()
    with webdataset.TarWriter(str(folder / "runs.tar")) as tar:
        runs = [frames[at : at + RUN] for frames in scenes for at in range(0, len(frames), RUN)]
        for number, run in enumerate(runs * -(-16 // len(runs))):  # Each worker needs samples of its own.
            cameras = [(frame.pose.tolist(), frame.k.tolist()) for frame in run]
            files = {
                f"{place}.{kind}": torch_loader.read_file(getattr(frame, kind))
                for place, frame in enumerate(run)
                for kind in ("colour", "depth")
            }
            tar.write({"__key__": f"{number:06}", "json": json.dumps(cameras).encode(), **files})
    BaseWebdatasetFactory.prepare_dataset(folder, ["runs.tar"], split_parts_ratio=[("train", 1.0)], workers=1)
    (folder / ".nv-meta/dataset.yaml").write_text(
        "__module__: megatron.energon\n__class__: CrudeWebdataset\n"
    )


def frames_of(sample: dict) -> list[torch_loader.Posed]:
    return [
        torch_loader.Posed(f"{place}.colour", f"{place}.depth", np.float32(pose), np.array(k))
        for place, (pose, k) in enumerate(json.loads(sample["json"]))
    ]


@energon.stateless
def as_it_is(sample: dict) -> dict:
    return sample


class Encoder(energon.TaskEncoder):
    decoder, cookers = None, (energon.Cooker(as_it_is),)

    def __init__(self, recipe: dict):
        super().__init__()
        self.recipe, self.rng = recipe, None

    def encode_sample(self, sample: dict) -> dict:
        if self.rng is None:
            cv2.setNumThreads(1)
            keep_pages()
            self.rng = random.Random(energon.WorkerConfig.active_worker_config.rank_worker_id())
        return torch_loader.draw_pack([frames_of(sample)], self.recipe, self.rng, sample.__getitem__)


def data_loader(folder: Path, recipe: dict, workers: int):
    dataset = energon.get_train_dataset(
        folder,
        worker_config=energon.WorkerConfig(rank=0, world_size=1, num_workers=workers),
        batch_size=None,
        shuffle_buffer_size=None,
        max_samples_per_sequence=None,
        task_encoder=Encoder(recipe),
    )
    return energon.get_loader(dataset)
