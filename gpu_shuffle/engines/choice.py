"""The engine for `engine=None`."""

from gpu_shuffle.common.checks import readable_bytes
from gpu_shuffle.engines.base import Engine
from gpu_shuffle.engines.buckets.engine import Buckets
from gpu_shuffle.engines.resident import Resident, resident_bytes
from gpu_shuffle.storage.loading import Load


def choose_engine(load: Load) -> tuple[Engine, str]:
    """An engine, and the reason for it."""
    device, (free, total) = load.backend.device, load.backend.memory()
    others, still_loading = resident_bytes(device)
    rows = f"the packed rows (about {readable_bytes(load.packed_bytes)})"
    with_others = f"{rows} and other loaders' ({readable_bytes(others)})" if others else rows
    memory = "this rank's share of RAM" if device == "cpu" else f"the memory of {device}"
    if 3 * (load.packed_bytes + others) >= total:
        return Buckets(), f"{with_others} would take over a third of {memory} ({readable_bytes(total)})"
    # A GPU commits memory at once, so joining blocks that were not packed in place needs room for both.
    in_place = device == "cpu" or (load.encoder.guess_is_complete and not load.encoder.list_kinds)
    if load.packed_bytes * (1 if in_place else 2) + still_loading > free:
        return Buckets(), f"{rows} do not fit in what is free of {memory} ({readable_bytes(free)})"
    return Resident(), f"{with_others} take under a third of {memory} ({readable_bytes(total)})"
