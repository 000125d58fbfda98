"""Compiled kernels of the host renderer. They release the GIL and check no bounds."""
