"""Qwen3.5: the inputs of Qwen3-VL, for a model with linear attention."""

from dali_mm.formats.transformers.qwen3_vl import Qwen3VL


class Qwen35(Qwen3VL):
    """The family of Qwen3.5 and Qwen4."""

    name = "qwen3_5"
    model_names = ("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp")
    needs_processor = True
    takes_sample_indexes = True

    @property
    def keeps_samples_apart(self) -> bool:
        """False, because only the kernels of flash-linear-attention restart its state for each sample."""
        return False
