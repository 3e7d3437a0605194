"""The engine for `engine=None`."""

from gpu_shuffle.engines.base import Engine, Job
from gpu_shuffle.engines.resident import Resident


def choose_engine(job: Job) -> tuple[Engine, str]:
    """An engine, and the reason for it."""
    return Resident(), "it is the default"
