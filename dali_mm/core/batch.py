"""The batch that training reads."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from dali_mm.core.format import Format
from dali_mm.core.sample import SampleId
from dali_mm.core.step import FramedStep


class Origin(NamedTuple):
    """What it takes to draw a batch, beside its tensors."""

    step: FramedStep
    format: Format
    as_html: Callable[["Batch"], str]


class Batch(dict[str, Any]):
    """A dict with the keys that the format names. They can also be read and set as attributes.

    ``samples`` says in order where each sample came from. A batch with ``is_filler`` set lists none, and only
    keeps its rank in step. The methods that move tensors return a new batch.
    """

    def __init__(
        self,
        entries: Mapping[str, Any] | Iterable[tuple[str, Any]],
        samples: Iterable[SampleId] = (),
        *,
        is_filler: bool = False,
    ) -> None:
        self.samples: tuple[SampleId, ...] = tuple(samples) or getattr(entries, "samples", ())
        self.is_filler: bool = is_filler or getattr(entries, "is_filler", False)
        self._origin: Origin | None = getattr(entries, "_origin", None)
        super().__init__(entries)

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(f"this batch has no {key!r}") from None

    def __setattr__(self, key: str, value: Any) -> None:
        if key in self and key not in vars(self):
            self[key] = value
        else:
            super().__setattr__(key, value)

    def __repr__(self) -> str:
        return f"Batch({len(self.samples)} samples: {', '.join(self)})"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_origin": None}

    def _repr_html_(self) -> str | None:
        return self._origin.as_html(self) if self._origin else None

    def to_dict(self) -> dict[str, Any]:
        return dict(self)

    def copy(self) -> "Batch":
        return Batch(self)

    def to(self, *args: Any, **kwargs: Any) -> "Batch":
        """Takes the arguments of ``Tensor.to``. A dtype leaves ids, indexes and boolean masks as they are."""

        def move(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_floating_point():
                return tensor.to(*args, **kwargs)
            device = tensor.new_empty(0).to(*args, **kwargs).device
            return tensor.to(device, non_blocking=kwargs.get("non_blocking", False))

        return self._map(move)

    def cuda(self, device: torch.device | int | str | None = None, non_blocking: bool = False) -> "Batch":
        return self._map(lambda tensor: tensor.cuda(device, non_blocking))

    def pin_memory(self) -> "Batch":
        """Pins the tensors that are on the CPU. Without a GPU there is nothing to pin for."""
        pinnable = torch.cuda.is_available()
        return self._map(lambda tensor: tensor.pin_memory() if pinnable and tensor.is_cpu else tensor)

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        def visit(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return change(value)
            if isinstance(value, dict):
                return {key: visit(entry) for key, entry in value.items()}
            return [visit(entry) for entry in value] if isinstance(value, list) else value

        changed = Batch(self)
        changed.update(visit(self))
        return changed
