"""Random documents of token ids."""

RANGES = [(0, 255), (0, 50_000), (1, 128_255), (-7, 9), (2**40, 2**40 + 2**31), (-(2**63), 2**63 - 1)]
"""One for each way in which tokens are packed."""


def documents(rng, count, longest, low=1, high=999):
    """Some are empty."""
    return [rng.integers(low, high, size, endpoint=True).tolist() for size in rng.integers(0, longest + 1, count)]
