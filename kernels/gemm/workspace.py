"""The workspace of split-K: a counter for each output tile, and memory for the partial sums.

A kernel leaves its counters at zero, so they can be reused without clearing, but only by launches
that cannot overlap. Each stream therefore has its own counters. So has each launch in a CUDA graph,
which may be replayed on any stream. Counters come from a pool that is never freed. The first stream
of a device also keeps memory for partials, which saves its launches an allocation.
"""

import threading

import torch

_MAX_COUNTERS = 1024  # that one launch takes from the pool
_POOL_COUNTERS = 1 << 20
_PARTIAL_FLOATS = 1 << 21  # on an H100, enough by default for 16 tokens, and mostly for 32

_lock = threading.Lock()
_free_counters: dict[torch.device, torch.Tensor] = {}
_free_partials: dict[torch.device, torch.Tensor] = {}
_by_stream: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor | None]] = {}


def reserve(device: torch.device) -> None:
    """Make a device's pool, except during graph capture, which would only record the zeroing."""
    on_gpu = device.type == "cuda"
    if device in _free_counters or (on_gpu and torch.cuda.is_current_stream_capturing()):
        return
    pool = torch.zeros(_POOL_COUNTERS, dtype=torch.int32, device=device)
    if on_gpu:
        torch.cuda.current_stream(device).synchronize()  # other streams will use it
    if _free_counters.setdefault(device, pool) is pool:
        _free_partials[device] = pool.new_empty(_PARTIAL_FLOATS, dtype=torch.float32)


def _take(device: torch.device, count: int) -> torch.Tensor | None:
    """The next `count` counters of the pool, or None if it has run out."""
    with _lock:
        pool = _free_counters.get(device)
        if pool is None or len(pool) < count:
            return None
        _free_counters[device] = pool[count:]
        return pool[:count]


def stream_of(index: int) -> int:
    """The current stream of a tensor's `get_device()`. On a CPU, each thread counts as one."""
    return threading.get_ident() if index < 0 else torch._C._cuda_getCurrentRawStream(index)


def borrow(index: int, stream: int, tiles: int, floats: int) -> tuple[torch.Tensor, torch.Tensor]:
    """At least `tiles` zeroed counters and `floats` floats, for a launch on this stream."""
    capturing = index >= 0 and torch._C._cuda_isCurrentStreamCapturing()
    shared = tiles <= _MAX_COUNTERS and not capturing
    kept = _by_stream.get((index, stream)) if shared else None
    counters, partials = kept or _allocate(index, stream, tiles, shared)
    if partials is None or floats > _PARTIAL_FLOATS:
        partials = counters.new_empty(floats, dtype=torch.float32)
    return counters, partials


def _allocate(
    index: int, stream: int, tiles: int, shared: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    device = torch.device("cpu") if index < 0 else torch.device("cuda", index)
    reserve(device)
    counters = _take(device, _MAX_COUNTERS if shared else tiles) if tiles <= _MAX_COUNTERS else None
    if counters is None:
        return torch.zeros(tiles, dtype=torch.int32, device=device), None
    if not shared:
        return counters, None
    return _by_stream.setdefault((index, stream), (counters, _free_partials.pop(device, None)))
