import torch
from tensordict import TensorDict

from tests.support.batches import once

IDS = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "img_token_shift": 100}


def write_store(folder, **fields):
    """By tensordict itself."""
    tensors = {
        key: value if isinstance(value, TensorDict) else torch.as_tensor(value)
        for key, value in fields.items()
    }
    TensorDict(tensors, [len(next(iter(tensors.values())))]).memmap(str(folder))
    return folder


def token_recipe(path, format_=None, source=None, kind="tokens", **settings):
    settings = {"shuffle": False, "packing": {"rows": 64}} | settings
    return once(kind, path, source, format={"name": "tokens"} | IDS | (format_ or {}), **settings)
