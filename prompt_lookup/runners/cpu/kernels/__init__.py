"""The Numba source of the kernels. It is imported only when a kernel has to be compiled."""
