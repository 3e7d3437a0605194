"""The CPU back end: Numba kernels over NumPy arrays."""
