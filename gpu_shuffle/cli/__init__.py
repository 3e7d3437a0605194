"""The `gpu-shuffle` command."""
