"""The memory in which the splits of a matmul meet: a counter for each tile, and their parts.

A kernel leaves its counters at zero, so they can be reused without clearing, but only by launches
that cannot overlap. Each stream therefore has its own, and so has each launch in a CUDA graph,
which may be replayed on any stream. They come from a pool that is never freed. The first stream of
a device also keeps memory for parts, which spares its launches an allocation.
"""

import threading

import torch

_MOST = 1024  # counters of one launch
_POOL = 1 << 20
_PARTS = 1 << 21  # floats: what the rule needs on an H100 for up to 16 tokens, and mostly for 32

_lock = threading.Lock()
_unused: dict[torch.device, torch.Tensor] = {}
_unused_parts: dict[torch.device, torch.Tensor] = {}
_of_streams: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor | None]] = {}


def reserve(device: torch.device) -> None:
    """Make a device's pool. A graph capture would only record the clearing, so it cannot."""
    if device in _unused or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return
    pool = torch.zeros(_POOL, dtype=torch.int32, device=device)
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()  # other streams will use it
    if _unused.setdefault(device, pool) is pool:
        _unused_parts[device] = pool.new_empty(_PARTS, dtype=torch.float32)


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


def borrow(index: int, stream: int, tiles: int, floats: int) -> tuple[torch.Tensor, torch.Tensor]:
    """At least so many zeros and floats, for a launch on this stream of the current device."""
    shared = tiles <= _MOST and not (index >= 0 and torch._C._cuda_isCurrentStreamCapturing())
    kept = _of_streams.get((index, stream)) if shared else None
    counters, parts = kept or _set_aside(index, stream, tiles, shared)
    if parts is None or floats > _PARTS:
        parts = counters.new_empty(floats, dtype=torch.float32)
    return counters, parts


def _set_aside(
    index: int, stream: int, tiles: int, shared: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    device = torch.device("cpu") if index < 0 else torch.device("cuda", index)
    reserve(device)
    counters = _take(device, _MOST if shared else tiles) if tiles <= _MOST else None
    if counters is None:
        return torch.zeros(tiles, dtype=torch.int32, device=device), None
    if not shared:
        return counters, None
    return _of_streams.setdefault((index, stream), (counters, _unused_parts.pop(device, None)))
