"""``Batch``, the dict of tensors that a training loop receives."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from dali_mm.core.format import Format
from dali_mm.core.pixels import Pixels
from dali_mm.core.sample import SampleId
from dali_mm.core.step import FramedStep
from dali_mm.util.key_table import key_table

_BESIDE_SAMPLES = ("references", "fields")
"""The attributes that some batches have. Each holds one value for each sample."""

_batch_of_key: "WeakValueDictionary[int, Batch]" = WeakValueDictionary()
"""Each living batch, by the identity of each of its keys.

Trainers rebuild a batch as ``type(batch)(entries)``, and only the key objects pass through that unchanged. So
each batch has copies of its own, by which a new batch finds the one that it is rebuilt from.
"""


class Origin(NamedTuple):
    """What a preview needs to draw a batch, in addition to the batch's tensors."""

    read_step: Callable[[], FramedStep]
    format: Format
    as_html: Callable[["Batch"], str]
    pixels: Pixels
    """The rendered pixels, if a model's processor has rearranged them."""

    @property
    def step(self) -> FramedStep:
        """The step that the batch was made of."""
        return self.read_step()


class Batch(OrderedDict[str, Any]):
    """A dict with the keys that the format defines. The keys can also be read and set as attributes.

    ``samples`` lists where each sample came from, in order. A batch with ``is_filler`` set lists no samples,
    and exists only to keep its rank in step with the others. The methods that move tensors return a new
    batch.

    Prompts for generation also have ``references``, each row's reference answer or None. Batches of the
    format ``transformers`` have ``fields``, a dict of each row's chosen fields. Both follow the order of
    ``samples``, and neither is among the entries, so they do not reach the model. Nor are the ``views`` for a
    second encoder.

    A batch that is built from another's keys gets its attributes. They therefore survive when Lightning,
    Accelerate, DDP or FSDP rebuilds a batch. FSDP keeps the class only of an ``OrderedDict``.
    """

    __eq__, __ne__ = dict.__eq__, dict.__ne__  # The order of the keys does not count.

    def __init__(
        self,
        entries: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
        samples: Iterable[SampleId] = (),
        *,
        is_filler: bool = False,
    ) -> None:
        self.samples: tuple[SampleId, ...] = ()
        self.is_filler: bool = False
        self._origin: Origin | None = None
        if isinstance(entries, Batch):
            self._inherit(entries)
        super().__init__(entries)
        vars(self).update(samples=tuple(samples) or self.samples, is_filler=is_filler or self.is_filler)
        if self.is_filler:
            vars(self).update({name: () for name in _BESIDE_SAMPLES if name in vars(self)})

    def __setitem__(self, key: str, value: Any) -> None:
        if type(key) is str and len(key) > 1 and key not in self:  # Python never copies a shorter string.
            if not self and (source := _batch_of_key.get(id(key))) is not None:
                self._inherit(source)
            key = key[0] + key[1:]
            # The copy must outlive its entry, or another object could take its identity.
            vars(self).setdefault("_own_keys", []).append(key)
            _batch_of_key[id(key)] = self
        super().__setitem__(key, value)

    def _inherit(self, source: "Batch") -> None:
        vars(self).update({name: value for name, value in vars(source).items() if name != "_own_keys"})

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

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name != "_own_keys"}
        return Batch, (), state | {"_origin": None}, None, iter(self.items())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _repr_html_(self) -> str:
        return self._origin.as_html(self) if self._origin else key_table(self, len(self.samples))

    def to_dict(self) -> dict[str, Any]:
        """Returns the entries as a plain dict."""
        return dict(self)

    def copy(self) -> "Batch":
        """Returns a shallow copy that keeps the batch's attributes, such as ``samples``."""
        return Batch(self)

    def to(self, *args: Any, **kwargs: Any) -> "Batch":
        """Returns a batch whose tensors are moved or cast, given the arguments of ``Tensor.to``.

        A dtype applies only to floating-point tensors, so ids, indexes and boolean masks keep their types.
        """

        def move(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_floating_point():
                return tensor.to(*args, **kwargs)
            device = tensor.new_empty(0).to(*args, **kwargs).device
            return tensor.to(device, non_blocking=kwargs.get("non_blocking", False))

        return self._map(move)

    def cuda(self, device: torch.device | int | str | None = None, non_blocking: bool = False) -> "Batch":
        """Returns a batch whose tensors are on a GPU."""
        return self._map(lambda tensor: tensor.cuda(device, non_blocking))

    def pin_memory(self) -> "Batch":
        """Returns a batch whose CPU tensors are in pinned memory. Without a GPU, nothing is pinned."""
        pinnable = torch.cuda.is_available()
        return self._map(lambda tensor: tensor.pin_memory() if pinnable and tensor.is_cpu else tensor)

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        def visit(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return change(value)
            if isinstance(value, dict):
                return {key: visit(entry) for key, entry in value.items()}
            if isinstance(value, list):
                return [visit(entry) for entry in value]
            return value

        changed = Batch(self)
        changed.update(visit(self))
        if "views" in vars(self):
            changed.views = visit(self.views)
        return changed
