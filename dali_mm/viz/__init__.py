"""Pictures of a batch that a ``Loader`` made, drawn from its own tensors.

The checks give panels, which display themselves in Jupyter. ``page`` joins them all.
"""

from dali_mm.viz.clouds import cloud, save_ply
from dali_mm.viz.frames import pictures, views
from dali_mm.viz.pages import page
from dali_mm.viz.sequence import attention, rope, strip, text
from dali_mm.viz.warps import warp

__all__ = ["attention", "cloud", "page", "pictures", "rope", "save_ply", "strip", "text", "views", "warp"]
