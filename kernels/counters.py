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
_of_streams: dict[tuple[torch.device, int], torch.Tensor] = {}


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


def borrow(device: torch.device, count: int) -> torch.Tensor:
    """`count` or more zeros for a launch on the current stream of `device`, the current one."""
    cuda = device.type == "cuda"
    if count > MOST or (cuda and torch.cuda.is_current_stream_capturing()):
        counters = _take(device, count) if count <= MOST else None
    else:
        stream = torch._C._cuda_getCurrentRawStream(device.index) if cuda else threading.get_ident()
        counters = _of_streams.get((device, stream))
        if counters is None:
            reserve(device)
            if (counters := _take(device, MOST)) is not None:
                _of_streams[device, stream] = counters
    return torch.zeros(count, dtype=torch.int32, device=device) if counters is None else counters
