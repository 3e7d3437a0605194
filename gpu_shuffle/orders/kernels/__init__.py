"""Numba kernels that plan on the host, in integers only. Changing what one computes changes an order."""
