"""Where a loader stands, and that place as a saved state."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

VERSION = 1

_FIELDS = {
    "version": int,
    "epoch": int,
    "step": int,
    "position": int,
    "finished": bool,
    "seed": int,
    "num_rows": int,
    "order": str,
    "depends_on": str,
    "plan": str,
}


class Standing(enum.Enum):
    SELECTED = enum.auto()
    """The next pass starts the epoch from its start."""
    PLACED = enum.auto()
    """By `seek` or a state: the next pass starts here, even after `set_epoch` of this epoch."""
    RESTORED_AT_END = enum.auto()
    """The next pass is the next epoch, unless `set_epoch` asks for this one, of which nothing is left."""
    USED = enum.auto()
    """A pass has delivered from this epoch, so the next pass is the next epoch."""


@dataclass(slots=True)
class Cursor:
    epoch: int = 0
    standing: Standing = Standing.SELECTED
    step: int = 0
    position: int | None = 0
    """Global. None after `seek`, until the ranks are known and say what the step stands for."""
    finished: bool = False
    depends_on: str = ""
    """What the order took from the batch size and ranks when `position` was reached."""
    plan: str = ""
    """The plan's digest."""

    def next_pass(self) -> "Cursor":
        moves_on = self.standing in (Standing.USED, Standing.RESTORED_AT_END)
        return Cursor(self.epoch + 1) if moves_on else self


def save(cursor: Cursor, identity: Mapping[str, Any]) -> dict[str, Any]:
    """`identity` has the seed, row count and order."""
    place = {key: getattr(cursor, key) for key in _FIELDS if key != "version" and key not in identity}
    return {"version": VERSION, **place, **identity}


def load(state: object, identity: Mapping[str, Any]) -> Cursor:
    remedy = "Pass what state_dict() returned, unchanged."
    if not isinstance(state, Mapping):
        raise TypeError(f"A state must be a dict, got a {type(state).__name__}. {remedy}")
    if type(state.get("version")) is int and state["version"] > VERSION:
        raise ValueError(
            f"The state has format version {state['version']}, and this release reads up to {VERSION}. "
            "Upgrade gpu_shuffle."
        )
    for key, kind in _FIELDS.items():
        if key not in state:
            raise ValueError(f"The state is malformed: it has no {key!r}. {remedy}")
        value = state[key]
        if type(value) is not kind or (kind is int and not (key == "version") <= value < 2**64):
            raise ValueError(f"The state is malformed: its {key!r} is {value!r}. {remedy}")
    if state["position"] == 0 and (state["finished"] or state["step"]):
        raise ValueError(f"The state is malformed: it is past an epoch's start, yet at position 0. {remedy}")
    differing = [
        f"{key} is {state[key]} in the state and {value} here" for key, value in identity.items() if state[key] != value
    ]
    if differing:
        raise ValueError(
            f"The state belongs to another loader: {'; '.join(differing)}. Make the loader as it was, or "
            "start afresh with set_epoch."
        )
    standing = Standing.RESTORED_AT_END if state["finished"] else Standing.PLACED
    place = (state[key] for key in ("step", "position", "finished", "depends_on", "plan"))
    return Cursor(state["epoch"], standing, *place)
