"""Trains a small multi-view depth model on G2VLM batches under DDP. Run it again, and it resumes.

make demo
.venv/bin/torchrun --standalone --nproc-per-node 2 examples/train_depth_ddp.py
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from dali_mm import Batch, Loader


class DepthModel(nn.Module):
    """Each view's features meet the mean of its scene's, and become log depth."""

    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Sequential(
            nn.Conv2d(5, 32, 7, 7), nn.GELU(), nn.Conv2d(32, 32, 3, padding=1), nn.GELU()
        )
        self.decode = nn.Sequential(nn.Conv2d(64, 32, 1), nn.GELU(), nn.Conv2d(32, 49, 1), nn.PixelShuffle(7))

    def forward(self, images: torch.Tensor, k: torch.Tensor, views: int) -> torch.Tensor:
        pixels = torch.meshgrid(
            *(torch.arange(n, device=k.device) for n in images.shape[:1:-1]), indexing="xy"
        )
        rays = (torch.stack(pixels) - k[:, :2, 2, None, None]) / k.diagonal(0, 1, 2)[:, :2, None, None]
        features = self.encode(torch.cat([images, rays], dim=1))
        scenes = features.unflatten(0, (-1, views)).mean(1).repeat_interleave(views, dim=0)
        return self.decode(torch.cat([features, scenes], dim=1))[:, 0]


def loss_of(model: nn.Module, batch: Batch) -> torch.Tensor:
    guess = model(batch.packed_dino_image_tensor_list, batch.packed_intrinsics, batch.img_per_seq_lens[0])
    mask = batch.packed_point_masks
    errors = (guess - batch.packed_depths.clamp(min=1e-3).log()).abs() * mask
    return errors.sum() / mask.sum().clamp(min=1)  # A filler's masks are all false.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("dali-mm-demo"))
    parser.add_argument("--out", type=Path, default=Path("runs/depth"))
    options = parser.parse_args()

    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    loader = Loader(
        {
            "tokenizer": "bytes",
            "epochs": 49,
            "packing": {"max_tokens": 300},
            "views": {"size": 112, "count": [2, 4], "aspect": [0.5, 1.0]},
            "sources": [{"kind": "scenes", "path": options.data / "scenes"}],
        }
    )
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(DepthModel().to(loader.device))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)

    def checkpoint() -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "loader": loader.checkpointable()}

    done = max((int(file.parent.name) for file in options.out.glob("*/.metadata")), default=0)
    saved = checkpoint()  # In every run, since it starts Adam's state with a step of size 0.
    if done:
        dcp.load(saved, checkpoint_id=options.out / str(done))
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])

    for step, batch in enumerate(loader, done + 1):
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if loader.rank == 0 and not batch.is_filler:
            print(f"step {step} of {len(loader)}: loss {loss.item():.8f}", flush=True)
        if step % 10 == 0:
            dcp.save(checkpoint(), checkpoint_id=options.out / str(step))
    loader.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
