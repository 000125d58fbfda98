"""What this machine has: versions, a driver, a GPU and its JPEG engines."""

import ctypes
import os
import platform
from importlib import metadata
from typing import Any

import torch

from dali_mm.runtime.placement import why_no_gpu

_PACKAGES = ("dali-mm", "torch", "numpy", "numba", "pillow", "transformers", "av", "pyarrow", "s3fs")
_HARDWARE_BACKEND, _ARCH_MISMATCH = 3, 7
"""From nvjpeg.h."""


def versions() -> dict[str, str | None]:
    found = {(one.name or "").lower(): one.version for one in metadata.distributions()}
    dali = {name: version for name, version in found.items() if name.startswith("nvidia-dali")}
    return {"python": platform.python_version(), **{name: found.get(name) for name in _PACKAGES}, **dali}


def hardware(device: torch.device) -> dict[str, Any]:
    facts = {"cores": len(os.sched_getaffinity(0)), "driver": _driver()}
    if device.type != "cuda":
        return facts | {"gpu": None, "why_no_gpu": why_no_gpu(), "hardware_decoder": None}
    card = torch.cuda.get_device_properties(device)
    name = f"{card.name} ({device}, {card.total_memory / 2**30:.0f} GiB, sm_{card.major}{card.minor})"
    with torch.cuda.device(device):
        return facts | {"gpu": name, "hardware_decoder": _jpeg_engines()}


def _driver() -> str | None:
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    version = ctypes.create_string_buffer(96)
    if library.nvmlInit_v2() == 0:
        library.nvmlSystemGetDriverVersion(version, len(version))
        library.nvmlShutdown()
    return version.value.decode() or None


def _jpeg_engines() -> str:
    """Asks nvJPEG, since DALI does not tell."""
    try:
        shipped = (file for file in metadata.files("nvidia-nvjpeg-cu12") or () if "libnvjpeg.so" in file.name)
        library = ctypes.CDLL(str(next(shipped).locate()))
    except (metadata.PackageNotFoundError, StopIteration, OSError):
        return "unknown: nvJPEG is not found"
    handle, engines, cores = ctypes.c_void_p(), ctypes.c_uint(), ctypes.c_uint()
    status = library.nvjpegCreateEx(_HARDWARE_BACKEND, None, None, 0, ctypes.byref(handle))
    if status == 0:
        status = library.nvjpegGetHardwareDecoderInfo(handle, ctypes.byref(engines), ctypes.byref(cores))
        library.nvjpegDestroy(handle)
    if status not in (0, _ARCH_MISMATCH):
        return f"unknown: nvJPEG fails with status {status}"
    return (
        f"{engines.value} engines of {cores.value} cores" if engines.value else "none: JPEGs decode in CUDA"
    )
