"""Turns Renders into tensors, either with DALI pipelines or with compiled kernels on the host."""
