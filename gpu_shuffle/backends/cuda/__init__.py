"""The CUDA back end: kernels in CUDA C++ over CuPy arrays, and cuDF's decoder where it is installed."""
