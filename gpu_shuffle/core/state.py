"""A place in an epoch, and that place as a saved state."""

from collections.abc import Mapping
from typing import Any, NamedTuple

VERSION = 1

_REMEDY = "Pass what state_dict() returned, unchanged."


class Place(NamedTuple):
    """At an epoch's start, all but the epoch are at their defaults."""

    epoch: int
    step: int = 0
    position: int = 0
    """Counted over all ranks. It alone decides what a resumed pass delivers."""
    finished: bool = False
    world_size: int = 0
    """That of the ranks which reached the position."""
    depends_on: str = ""
    """What the order took from their number and batch size."""
    plan: str = ""
    """The plan's digest."""


class Identity(NamedTuple):
    """What a loader must share with the one whose state it loads."""

    seed: int
    num_rows: int
    order: str


_TYPES = {"version": int, **Place.__annotations__, **Identity.__annotations__}


def save(place: Place, identity: Identity) -> dict[str, Any]:
    return {"version": VERSION, **place._asdict(), **identity._asdict()}


def load(state: object, identity: Identity) -> Place:
    if not isinstance(state, Mapping):
        raise TypeError(f"A state must be a dict, got a {type(state).__name__}. {_REMEDY}")
    if type(state.get("version")) is int and state["version"] > VERSION:
        raise ValueError(
            f"The state has format version {state['version']}, and this release reads up to {VERSION}. "
            "Upgrade gpu_shuffle."
        )
    for key, kind in _TYPES.items():
        if key not in state:
            raise _malformed(f"it has no {key!r}")
        value, least = state[key], 1 if key == "version" else 0
        if type(value) is not kind or (kind is int and not least <= value < 2**64):
            raise _malformed(f"its {key!r} is {value!r}")
    place = Place(*(state[key] for key in Place._fields))
    if place.position == 0 and place != Place(place.epoch):
        raise _malformed("it is past an epoch's start, yet at position 0")
    differing = [
        f"{key} is {state[key]} in the state and {value} here"
        for key, value in identity._asdict().items()
        if state[key] != value
    ]
    if differing:
        raise ValueError(
            f"The state belongs to another loader: {'; '.join(differing)}. Make the loader as it was, or "
            "start afresh with set_epoch."
        )
    return place


def check_position(place: Place, size: int) -> None:
    """`size` is the number of positions in the place's epoch."""
    if place.position > size or place.finished != (place.position == size):
        raise _malformed(
            f"position {place.position} with finished={place.finished} is no place in an epoch of {size} rows"
        )


def check_geometry(place: Place, depends_on: str) -> None:
    if place.position and not place.finished and place.depends_on != depends_on:
        raise ValueError(
            f"The state is from the middle of an epoch whose order depends on {place.depends_on}, and this "
            f"loader has {depends_on}. Use the saved setting, or start the next epoch with seek({place.epoch + 1}, 0)."
        )


def check_plan(place: Place, digest: str) -> None:
    if place.plan != digest:
        raise ValueError(
            f"The order of epoch {place.epoch} is not the one that the state was saved in (hash {digest}, was "
            f"{place.plan}). Restore what it is computed from, or go on with seek({place.epoch + 1}, 0)."
        )


def _malformed(why: str) -> ValueError:
    return ValueError(f"The state is malformed: {why}. {_REMEDY}")
