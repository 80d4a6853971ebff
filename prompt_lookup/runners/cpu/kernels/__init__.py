"""The kernels' source, for Numba. It is imported only to compile what the cache folder lacks."""
