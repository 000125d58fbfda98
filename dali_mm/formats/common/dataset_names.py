"""The spellings of datasets' names that G2VLM and Pi3 look up. Under any other, their normal loss is off."""

from dali_mm.sources.scenes.presets import name_key

_IN_BOTH = (
    "BlendedMVG",
    "BlinkVision",
    "DTU",
    "ETH3D",
    "FlyingThings3D",
    "MidAir",
    "Monkaa",
    "PointOdyssey",
    "Sintel",
    "Spring",
)
# G2VLM's spelling, Pi3's spelling, and any others.
_SPELLINGS = (
    *((name, name) for name in _IN_BOTH),
    ("arkit_high", "ARKitScenes_highres", "arkitsceneshighres"),
    ("arkitscenes", "ARKitScenes"),
    ("ariasyn", "ariasyn", "ase", "asev2"),
    ("blendedmvs", "BlendedMVS"),
    ("dl3dv", "dl3dv", "dl3dv10k"),
    ("DynamicStereo", "DynamicStereo", "dynamicreplica"),
    ("gtasfm", "GTA-sfm"),
    ("habitat", "Habitat"),
    ("hypersim", "Hypersim"),
    ("mapfree", "mapfree"),
    ("matrixcity", "MatrixCity"),
    ("omniworld", "omniworld"),
    ("scannet", "ScanNet", "scannetv2"),
    ("scannetpp", "Scannetpp", "scannetppv2"),
    ("tartanair", "TarTanAir", "tartanairv2", "tav2wb", "tartanairv2wb"),
    ("taskonomy", "Taskonomy"),
    ("unreal4k", "Unreal4k", "unrealstereo4k"),
    ("VirtualKitti", "VirtualKitti", "vkitti", "vkitti2", "virtualkitti2"),
)
G2VLM_NAMES, PI3_NAMES = (
    {name_key(name): names[trainer] for names in _SPELLINGS for name in names} for trainer in (0, 1)
)
