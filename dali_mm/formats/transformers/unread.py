"""Lets a model's processor run on a picture that has not been read, and hands its resizes to the caller.

A processor is given an ``Unread`` tensor, which has a shape but no values. When it resizes that, torchvision
calls the function that the tensor carries. Planning thus learns the sizes that the processor wants. Collating
returns the rendered pixels instead, and the processor goes on to crop, normalise and arrange them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional

from dali_mm.core.render import Filter
from dali_mm.geometry.camera import Size

Resizer = Callable[[Size, Filter], torch.Tensor]

_FILTERS: dict[object, Filter] = {"bilinear": "linear", "bicubic": "cubic", "lanczos": "lanczos"}
_FILTERS |= {1: "lanczos", 2: "linear", 3: "cubic"}  # Pillow's numbers
_JOINS = ("cat", "stack")
_KEEP_PIXELS = (*_JOINS, "clone", "contiguous", "flatten", "reshape", "squeeze", "to", "unsqueeze", "view")
"""The operations that leave the pixels as they are, as long as the type and the last three axes stay."""


class Unread(tv_tensors.Image):
    """A uint8 tensor [..., 3, H, W] without values, or anything that is computed from one."""

    resizers: tuple[Resizer, ...] = ()
    """Each returns one medium's pixels at a size. There are none once the pixels are not whole media's."""

    @classmethod
    def of(cls, shape: tuple[int, ...], resizer: Resizer) -> "Unread":
        """Returns a tensor of that shape, whose resizes ``resizer`` carries out."""
        tensor = torch.empty(shape, dtype=torch.uint8, device="meta").as_subclass(cls)
        tensor.resizers = (resizer,)
        return tensor

    @property
    def device(self) -> torch.device:
        """The CPU, since processors choose another filter than Lanczos for any other device."""
        return torch.device("cpu")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
            if not isinstance(result, torch.Tensor | list | tuple) or isinstance(result, torch.Size):
                return result
            inputs = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
            name, resizers = getattr(func, "__name__", ""), [getattr(one, "resizers", ()) for one in inputs]
            is_indexed = name == "__getitem__" and not isinstance(args[1], list | tuple)
            keeps = (name in _KEEP_PIXELS or is_indexed) and all(resizers)
            kept = torch.uint8, inputs[0].shape[-3:], sum(one.numel() for one in inputs)

            def marked(tensor: torch.Tensor) -> torch.Tensor:
                if not tensor.is_meta:
                    return tensor
                is_same = keeps and (tensor.dtype, tensor.shape[-3:], tensor.numel()) == kept
                unread = tensor if isinstance(tensor, cls) else tensor.as_subclass(cls)
                unread.resizers = sum(resizers, ()) if is_same else ()
                return unread

            return tree_map_only(torch.Tensor, marked, result)


functional.register_kernel(functional.grayscale_to_rgb, Unread)(lambda image: image)


@functional.register_kernel(functional.resize, Unread)
def _resize(image: Unread, size: Any, interpolation: Any, max_size: Any = None, antialias: Any = True) -> Any:
    filter_ = _FILTERS.get(getattr(interpolation, "value", interpolation))
    if not image.resizers or filter_ is None or max_size or not antialias or len(size) != 2:
        raise NotImplementedError("the renderers make only an antialiased resize of the whole picture")
    height, width = map(int, size)
    media = [resizer(Size(width, height), filter_).reshape(-1, height, width) for resizer in image.resizers]
    return (torch.cat(media) if len(media) > 1 else media[0]).reshape(*image.shape[:-2], height, width)
