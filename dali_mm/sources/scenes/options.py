"""The recipe keys that a layout can see while it reads a scene's folder."""

from dali_mm.sources.geometry_options import Axes, GeometryOptions


class FolderOptions(GeometryOptions):
    """The recipe keys of ``kind: scenes`` that say how the files of one scene are read."""

    upright: bool = False
    """Rotates colour images by their EXIF orientation tag; depth maps are not rotated. Set it if the cameras
    were estimated from the images as a viewer shows them."""
    normal_axes: Axes | None = None
    """The camera axes in which maps of normals are stored, in the form of `axes`. The default comes from the
    layout, and is usually the axes of the poses."""
    sparse_depth: bool = False
    """Takes depth from the 3D points of the scene's COLMAP model, in place of any depth maps. Each point that
    a frame has observed gives one valid pixel of a view. Scenes without such points are reported."""
    undistort: bool = True
    """Removes the lens distortion that a scene's files state, from colour and depth together. The intrinsics
    follow. If false, the distortion is ignored and reported."""
