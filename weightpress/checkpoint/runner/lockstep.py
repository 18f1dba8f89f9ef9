"""The ranks of a job while they calibrate, and so exchange sums and results at every layer."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from weightpress.calibration.ranks import Ranks, Value
from weightpress.checkpoint.runner.process_group import ProcessGroup
from weightpress.errors import WeightpressError

_PATIENCE = timedelta(hours=12)  # a rank may wait while another writes samples or solves a layer


class _Lockstep(Ranks):
    def __init__(self, handle: Any, device: torch.device) -> None:
        self._handle, self._group, self._device = handle, ProcessGroup(handle), device
        self.rank, self.size, self._failed = self._group.rank, self._group.size, False

    def exchange(self, value: Value) -> list[Value]:
        torch.save(value, buffer := io.BytesIO())
        self._failed = True  # until all have answered
        parts = self._group.gather(buffer.getvalue)
        self._failed = False
        return [torch.load(io.BytesIO(p), self._device, weights_only=False) for p in parts]

    def add_up(self, *tensors: torch.Tensor) -> None:
        self.exchange(None)  # which raises if a rank has failed
        try:
            for tensor in tensors:
                dist.all_reduce(tensor, group=self._handle)
        except RuntimeError:
            self._failed = True
            raise WeightpressError("another rank has died or does not answer") from None

    def tell(self, error: Exception) -> None:
        """Answer the others' next exchange with this rank's error, unless it came from them."""

        def fail() -> None:
            raise error

        if not self._failed:
            with suppress(type(error)):
                self._group.gather(fail)


@contextmanager
def in_lockstep(group: ProcessGroup, device: torch.device) -> Iterator[Ranks]:
    """If one rank fails inside, all raise."""
    if group.size == 1:
        yield Ranks()
        return
    ranks = _Lockstep(handle := dist.new_group(backend="gloo", timeout=_PATIENCE), device)
    try:
        yield ranks
        ranks.exchange(None)
    except Exception as error:
        ranks.tell(error)
        raise
    finally:
        with suppress(RuntimeError):
            dist.destroy_process_group(handle)
