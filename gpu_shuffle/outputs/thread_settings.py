"""What torch keeps for each thread, carried from the trainer's to another."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch


def with_callers_settings(device: torch.device, call: Callable[[], Any]) -> Callable[[], Any]:
    """On the caller's CUDA stream its work follows the batch's gather and precedes the trainer's use, with no event."""
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    casts = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
    default = torch.get_default_device()
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def call_with_settings() -> Any:
        with ExitStack() as settings:
            settings.enter_context(torch.inference_mode(inference))
            settings.enter_context(torch.set_grad_enabled(grad))
            for kind, dtype in casts.items():
                settings.enter_context(torch.autocast(kind, dtype))
            if default.type != "cpu":
                settings.enter_context(default)
            if stream is not None:
                torch.cuda.set_device(device)
                settings.enter_context(torch.cuda.stream(stream))
            return call()

    return call_with_settings
