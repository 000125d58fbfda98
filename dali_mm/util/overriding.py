"""Changes other people's objects for the length of a ``with`` block."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def replaced(instance: object, **attributes: object) -> Iterator[None]:
    """Sets attributes or overrides methods of one object until the ``with`` block ends."""
    originals = {name: value for name, value in vars(instance).items() if name in attributes}
    vars(instance).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(instance)[name]
        vars(instance).update(originals)


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Puts the model into evaluation mode, and afterwards gives each of its modules the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, was_training in modes:
            module.training = was_training
