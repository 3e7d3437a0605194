"""The order that a seed gives outlives releases, and so do the fingerprints and digests in saved states."""

import hashlib

import numpy as np
import pytest

import gpu_shuffle as gs
from tests.orders.planning import plans, rows

_NUMBERS = np.arange(5003) * 7919 % 5003
COLUMNS = {"label": _NUMBERS**2 // 700_000, "weight": _NUMBERS / 7, "a": _NUMBERS % 97, "b": _NUMBERS % 41}

ORDERS = {
    "lanes": gs.Lanes(),
    "natural": gs.Stratified("label"),
    "balanced": gs.Stratified("label", shares="balanced", num_samples=3000),
    "mapping": gs.Stratified("label", shares={label: 1 / (label + 1.01) for label in range(36)}),
    "function": gs.Stratified("label", shares=lambda epoch: {label: epoch + label for label in range(36)}),
    "replacement": gs.Weighted("weight"),
    "no replacement": gs.Weighted("weight", num_samples=3000, replacement=False),
    "by length": gs.ByLength("a", pool=10),
    "by tokens": gs.ByLength(["a", "b"], max_tokens=300),
    "custom": gs.Custom(lambda data, epoch, rng: rng.bit_generator.random_raw(99) % len(data), columns=["b", "a"]),
}

GOLDEN = {
    "lanes": ("Lanes", "", [0, 625, 1250, 1875, 2500], "66c14a9ce2c9a668"),
    "natural": (
        "Stratified('label', shares=None, num_samples=None)",
        "5236d0abc49fa89a81051ccae2760957",
        [1347, 346, 1225, 75, 4184],
        "53edb4fcac1270fc",
    ),
    "balanced": (
        "Stratified('label', shares='balanced', num_samples=3000)",
        "5236d0abc49fa89aee5ef22b27915436",
        [1255, 395, 1497, 75, 4241],
        "ceec00be5032800e",
    ),
    "mapping": (
        "Stratified('label', shares=hash 698f7144518542e7, num_samples=None)",
        "5236d0abc49fa89a75fb3042908e6ab1",
        [1354, 351, 1395, 136, 4162],
        "c8d75e58ea6fcc65",
    ),
    "function": (
        "Stratified('label', shares=a function, num_samples=None)",
        "5236d0abc49fa89a4cb6c7cd257e5f2b",
        [1368, 350, 1393, 46, 4239],
        "76cf1a1910137628",
    ),
    "replacement": (
        "Weighted('weight', num_samples=None, replacement=True)",
        "20f9b793bd382ef9",
        [3397, 3107, 4493, 3302, 4918],
        "470387a3891d1214",
    ),
    "no replacement": (
        "Weighted('weight', num_samples=3000, replacement=False)",
        "20f9b793bd382ef9",
        [620, 482, 2949, 1909, 3335],
        "997d28571f054d9b",
    ),
    "by length": (
        "ByLength(['a'], pool=10, max_tokens=None)",
        "9c0d4490a0c85f32",
        [1564, 4662, 2219, 341, 1561],
        "eb25f0fd26aa1df5",
    ),
    "by tokens": (
        "ByLength(['a', 'b'], pool=100, max_tokens=300)",
        "ca0a54d37d387d4f",
        [4162, 4700, 1932, 1839, 2377],
        "19e3da8063ff4cc0",
    ),
    "custom": ("Custom(columns=['a', 'b'])", "d243ca2157a57603", [3316, 4199, 594, 3289, 901], "47d7f76697e2d83f"),
}


def record(order):
    *_, plan = plans(order, COLUMNS, 3, seed=12345)
    index, bounds = rows(plan).tolist(), getattr(plan, "bounds", None)
    whole = hashlib.sha256(str([index, None if bounds is None else bounds.tolist()]).encode()).hexdigest()[:16]
    return order.fingerprint(), plan.digest, index[:5], whole


@pytest.mark.parametrize("name", ORDERS)
def test_an_order_is_what_it_has_always_been(name):
    assert record(ORDERS[name]) == GOLDEN[name]


def test_a_fingerprint_ignores_how_a_mapping_was_written():
    plain = gs.Stratified("c", shares={0: 1, 1: 2.0})
    assert plain.fingerprint() == "Stratified('c', shares={0: 1.0, 1: 2.0}, num_samples=None)"
    assert gs.Stratified("c", shares={np.int64(1): np.float32(2), 0: 1}).fingerprint() == plain.fingerprint()
