"""From Renders to tensors: the DALI pipelines, and the host kernels."""
