"""Times calls on a GPU with cold caches, in alternation."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

Call = Callable[[], object]

_COLD_BYTES = 200 * 10**6  # four times an H100's L2
_SMOKE_BYTES = 1 << 18
_ROUNDS = 15
_ENOUGH_US = 1e6  # a contender stops after this much time, once it has had three rounds


def copies(size: int, device: torch.device) -> int:
    """How many inputs of `size` bytes push each other out of L2. Tiny inputs are not copied."""
    return -(-_COLD_BYTES // size) if device.type == "cuda" and size > _SMOKE_BYTES else 1


def measure(contenders: Mapping[str, Sequence[Call]]) -> dict[str, dict[str, list[float] | None]]:
    """Microseconds per call as [lowest, median, highest], both eagerly and in a CUDA graph.

    A contender is the same call on several copies of its input, enough to push each other out of
    L2. A call that waits for the GPU cannot be captured, and has no graph time.
    """
    runs: dict[tuple[str, str], Call] = {}
    for name, calls in contenders.items():
        run = runs[name, "eager_us"] = _in_turn(calls)
        run()
        if not _waits(calls[0]):
            graph = torch.cuda.CUDAGraph()
            try:
                with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
                    run()
            except RuntimeError:  # the outer block has put the stream back
                continue
            runs[name, "graph_us"] = graph.replay

    samples: dict[tuple[str, str], list[float]] = {key: [] for key in runs}
    for _ in range(_ROUNDS):
        for key, run in runs.items():
            count = len(contenders[key[0]])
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
