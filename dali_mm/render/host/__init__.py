"""The host renderer and its compiled kernels. The kernels release the GIL and do not check bounds."""
