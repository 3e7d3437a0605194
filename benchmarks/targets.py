"""What the GPU path aims at, on an H100. This imports nothing, so that a broken machine can still list them."""

TARGETS = {
    "Gather, tabular": "8,000 M rows/s",
    "Gather, 768 floats": "410 M rows/s",
    "Gather, ragged int32": "120,000 M items/s",
    "Iterator, tabular in batches of 25,000": "1,000 M rows/s",
    "Iterator, from host memory (Shared)": "50 M rows/s",
    "A trainer's slowdown, from GPU memory": "1 %",
    "A trainer's slowdown, from host memory (Shared)": "3 %",
}
MEASURED = "measured: "
"""It starts each line that has a figure, in the target's unit."""
