"""One protocol for the device's work, and its twins for the CPU and for CUDA."""
