"""One rank of a job that saves and loads a loader's state as UniDisc does: the first rank alone saves."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

from dali_mm.compat.unidisc import get_dataloaders


def described(batch):
    return {
        "rows": [sample.row for sample in batch.samples],
        "is_filler": batch.is_filler,
        "modalities": batch["modality"].unique().tolist(),
    }


def main(folder):
    sections = json.loads((folder / "config.json").read_text())
    config = SimpleNamespace(**{name: SimpleNamespace(**keys) for name, keys in sections.items()})
    loader, _ = get_dataloaders(config, None, skip_valid=True, device="cpu")
    whole = []
    for batch in loader:
        whole.append(described(batch))
        if len(whole) == 2 and dist.get_rank() == 0:
            torch.save(loader.sampler.state_dict(), folder / "sampler.bin")
    dist.barrier()

    loader, _ = get_dataloaders(config, None, skip_valid=True, device="cpu")
    loader.sampler.load_state_dict(torch.load(folder / "sampler.bin", weights_only=True))
    report = {"whole": whole, "resumed": [described(batch) for batch in loader]}
    (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(Path(sys.argv[1]))
    dist.destroy_process_group()
