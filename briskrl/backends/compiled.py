"""A loss through torch.compile."""

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import counters

from briskrl import clock
from briskrl.backends.gradients import AnyLoss
from briskrl.errors import notify_once


class CompiledLoss:
    def __init__(self, loss: AnyLoss, device: torch.device) -> None:
        self._loss, self._clip = torch.compile(loss), torch.zeros((), device=device)
        self._first_clip: float | None = None
        self._is_scheduled = False

    def __call__(self, module: object, batch: object, settings: Any) -> tuple[Tensor, dict]:
        """Pass `clip_param` as a tensor once it has changed, or each value would recompile."""
        clip = getattr(settings, "clip_param", None)
        if self._first_clip is None:
            self._first_clip = clip
        self._is_scheduled |= clip != self._first_clip
        if self._is_scheduled and clip is not None:
            settings = copy.copy(settings)
            settings.clip_param = self._clip.fill_(clip)
        return self._loss(module, batch, settings)

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Leave a block's time out of the run's, if it compiles. Put the backward pass inside."""
        notify_once("compiling the loss, which may take minutes. time/seconds leaves that out.")
        graphs, started = counters["stats"]["unique_graphs"], time.perf_counter()
        yield
        if counters["stats"]["unique_graphs"] != graphs:
            clock.leave_out(time.perf_counter() - started)
