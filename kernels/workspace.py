"""The counters by which the splits of a matmul find the last of them.

A kernel leaves its counters at zero, so they can be reused without clearing, but only by launches
that cannot overlap. Each stream therefore has its own, and so has each launch in a CUDA graph,
which may be replayed on any stream. They come from a pool that is never freed.
"""

import threading

import torch

MOST = 1024  # of one launch
_POOL = 1 << 20

_lock = threading.Lock()
_unused: dict[torch.device, torch.Tensor] = {}
_of_streams: dict[tuple[int, int], torch.Tensor] = {}


def reserve(device: torch.device) -> None:
    """Make a device's pool. A graph capture would only record the clearing, so it cannot."""
    if device in _unused or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return
    pool = torch.zeros(_POOL, dtype=torch.int32, device=device)
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()  # other streams will use it
    _unused.setdefault(device, pool)


def _take(device: torch.device, count: int) -> torch.Tensor | None:
    with _lock:
        pool = _unused.get(device)
        if pool is None or len(pool) < count:
            return None
        _unused[device] = pool[count:]
        return pool[:count]


def stream_of(index: int) -> int:
    """The current stream of a tensor's `get_device()`. On a CPU, each thread counts as one."""
    return threading.get_ident() if index < 0 else torch._C._cuda_getCurrentRawStream(index)


def borrow(index: int, stream: int, count: int) -> torch.Tensor:
    """`count` or more zeros, for a launch on this stream of the current device."""
    shared = count <= MOST and not (index >= 0 and torch._C._cuda_isCurrentStreamCapturing())
    if shared and (counters := _of_streams.get((index, stream))) is not None:
        return counters
    device = torch.device("cpu") if index < 0 else torch.device("cuda", index)
    reserve(device)
    counters = _take(device, MOST if shared else count) if count <= MOST else None
    if counters is None:
        return torch.zeros(count, dtype=torch.int32, device=device)
    if shared:
        _of_streams[index, stream] = counters
    return counters
