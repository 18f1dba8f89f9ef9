"""Times calls on a GPU with cold caches, in alternation."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

from weightpress.kernels.gemm import workspace

Call = Callable[[], object]

_COLD_BYTES = 200 * 10**6  # four times an H100's L2
_SMOKE_BYTES = 1 << 18
_ROUNDS = 9
_ENOUGH_US = 2e4  # a contender stops after this much time, once it has had three rounds
_FEWEST_CALLS = 8  # in a round, so that starting a graph is a small part of its time...
_LONG_US = 400  # ...unless one call takes this long


def copies(size: int, device: torch.device) -> int:
    """How many inputs of `size` bytes push each other out of L2. Tiny inputs are not copied."""
    return -(-_COLD_BYTES // size) if device.type == "cuda" and size > _SMOKE_BYTES else 1


def measure(
    contenders: Mapping[str, Sequence[Call]], eager: bool = True, rounds: int = _ROUNDS
) -> dict[str, dict[str, list[float] | None]]:
    """Microseconds per call as [lowest, median, highest], both eagerly and in a CUDA graph.

    A contender is the same call on several copies of its input, enough to push each other out of
    L2. A call that waits for the GPU cannot be captured, and has no graph time. Unless `eager`,
    only such a call has an eager time.
    """
    runs: dict[tuple[str, str], tuple[Call, int]] = {}
    for name, calls in contenders.items():
        quick = len(calls) < _FEWEST_CALLS and _elapsed_us(calls[0]) < _LONG_US
        calls = [*calls] * (-(-_FEWEST_CALLS // len(calls)) if quick else 1)
        run, count = _in_turn(calls), len(calls)
        run()
        if not _waits(calls[0]) and (replay := _capture(run)):
            runs[name, "graph_us"] = replay, count
        if eager or (name, "graph_us") not in runs:
            runs[name, "eager_us"] = run, count

    samples: dict[tuple[str, str], list[float]] = {key: [] for key in runs}
    for _ in range(rounds):
        for key, (run, count) in runs.items():
            if len(samples[key]) < 3 or count * sum(samples[key]) < _ENOUGH_US:
                samples[key].append(_elapsed_us(run) / count)
    return {
        name: {mode: _spread(samples.get((name, mode))) for mode in ("graph_us", "eager_us")}
        for name in contenders
    }


def medians(times: Mapping[str, Mapping[str, list[float] | None]]) -> dict[str, float]:
    """Each contender's lower median, eager or in a graph, from the result of `measure`."""
    return {name: min(s[1] for s in modes.values() if s) for name, modes in times.items()}


def host_us(call: Call) -> float:
    """The median time that the host takes to queue a call."""
    samples = []
    for _ in range(_ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(10):
            call()
        samples.append(1e5 * (time.perf_counter() - start))
    return statistics.median(samples)


def _in_turn(calls: Sequence[Call]) -> Call:
    # The results stay alive, so that each call writes to other memory.
    return lambda: [call() for call in calls]


def _capture(run: Call) -> Call | None:
    """The replay of a graph of `run`, or None if it cannot be captured.

    `torch.cuda.graph` would also empty the allocator's cache, which takes longer than the timing.
    """
    graph, (stream, first) = torch.cuda.CUDAGraph(), _capture_state()
    counters = dict(workspace._free_counters)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        try:
            graph.capture_begin(first.pool())
            try:
                run()
            finally:
                graph.capture_end()
        except RuntimeError:
            return None
        finally:
            # Our graphs never run at the same time, so they can all have the same counters.
            workspace._free_counters.update(counters)
    return graph.replay


@functools.cache
def _capture_state() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """A stream to capture on, and a graph that keeps one memory pool alive for all the others."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
    with torch.cuda.graph(graph, stream=stream):
        torch.ones(1, device="cuda")
    return stream, graph


def _waits(call: Call) -> bool:
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def _elapsed_us(run: Call) -> float:
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    run()  # keeps the GPU busy while the timed launches are queued
    start.record()
    run()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end)


def _spread(samples: list[float] | None) -> list[float] | None:
    return [round(pick(samples), 3) for pick in (min, statistics.median, max)] if samples else None
