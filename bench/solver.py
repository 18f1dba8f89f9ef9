"""Times and tunes calibration's two kernels, and times a calibration of Llama-8B's blocks."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import weightpress as wp
from bench import timing, tuning
from bench.steps import Row, Setup, Step
from bench.targets import SHAPES
from weightpress.autotune.space import Config, Job
from weightpress.bits import same_bits
from weightpress.calibration.solver.inner_loops import BLOCK, score_scales, solve_block
from weightpress.engines._plugins import import_transformers
from weightpress.quant.elements import ELEMENTS

NAMES = ("int4", "e2m1", "nf4", "fp8")  # an element type for each way to round
_CANDIDATES, _GROUP = 18, 128


class Kernel(NamedTuple):
    call: Callable[..., torch.Tensor]  # takes the backend
    job: Job[torch.Tensor]
    weights: int  # that a launch handles, each counted once for every candidate


def kernels(name: str, shape: tuple[int, int], device: torch.device) -> dict[str, Kernel]:
    """The scale search of a whole [N, K] weight, and the solve of one block of its columns."""
    from weightpress.kernels.calibration import column_solve, scale_search

    (N, K), element, generator = shape, ELEMENTS[name], torch.Generator().manual_seed(0)

    def uniform(*sizes: int) -> torch.Tensor:
        return torch.rand(sizes, generator=generator).to(device)

    def steps(*sizes: int) -> torch.Tensor:
        return (uniform(*sizes) + 1) / (2 * element.max)

    columns = 2 * uniform(1, K, N) - 1
    search = element, columns, uniform(1, K), steps(_CANDIDATES, 1, K // _GROUP, N), None, _GROUP
    block = columns[:, :BLOCK].contiguous(), uniform(1, BLOCK, BLOCK) / 100, steps(1, BLOCK, N)
    solve = element, *block, None, None
    return {
        "search": Kernel(
            partial(score_scales, *search), scale_search.job(*search), _CANDIDATES * N * K
        ),
        "solve": Kernel(partial(solve_block, *solve), column_solve.job(*solve), BLOCK * N),
    }


def _is_right(job: Job[torch.Tensor], expected: torch.Tensor, config: Config) -> bool:
    return same_bits(job.run(config), expected)


def _measure(name: str, shape: tuple[int, int], setup: Setup) -> Iterator[Row]:
    for operation, (call, job, _) in kernels(name, shape, setup.device).items():
        row = tuning.tune([job], partial(_is_right, job, call("torch")), setup.smoke)
        calls = {backend: [partial(call, backend)] for backend in ("triton", "torch")}
        times = timing.measure(calls) if setup.device.type == "cuda" else {}
        yield {"operation": operation, **row, **times}


def _calibrate(setup: Setup) -> Iterator[Row]:
    hidden, wide, blocks, samples, length = (
        (128, 128, 1, 2, 16) if setup.smoke else (4096, 14336, 4, 128, 2048)
    )
    transformers, on_gpu = import_transformers(), setup.device.type == "cuda"
    sizes = {"hidden_size": hidden, "intermediate_size": wide, "num_hidden_layers": blocks}
    sizes["vocab_size"] = 96 if setup.smoke else 128256
    config = transformers.LlamaConfig(num_attention_heads=32, num_key_value_heads=8, **sizes)
    torch.manual_seed(0)
    rows = torch.randint(config.vocab_size, (samples + samples // 16 + 1, length)).tolist()
    calibration = wp.Calibration(rows, samples=samples, length=length)
    with tempfile.TemporaryDirectory() as folder:
        src, out = Path(folder, "src"), Path(folder, "out")
        with setup.device:
            model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16")
        model.save_pretrained(src)
        del model
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        wp.compress(src, out, "int4", calibration=calibration, device=setup.device)
        seconds = time.perf_counter() - started
    measured = {
        "seconds": seconds,
        "peak_bytes": torch.cuda.max_memory_allocated() if on_gpu else 0,
    }
    yield {"blocks": blocks, **(measured if on_gpu else {})}


def steps(setup: Setup) -> list[Step]:
    shape = (32, 128) if setup.smoke else SHAPES[1]
    found = [
        Step(
            "calibration", {"element": name, "shape": shape}, partial(_measure, name, shape, setup)
        )
        for name in NAMES[: 1 if setup.smoke else None]
    ]
    return [*found, Step("calibration", {"format": "int4"}, partial(_calibrate, setup))]
