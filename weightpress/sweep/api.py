"""`tune`: checks its arguments, makes the cases, and runs the sweep."""

import importlib.util
import math
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from weightpress.autotune.targets import TARGETS
from weightpress.checkpoint.io.source import Address, Location, path_name
from weightpress.errors import BackendError, InputError
from weightpress.formats.registry import make_format
from weightpress.planning.components import is_pipeline
from weightpress.specs import FLOATS, Spec
from weightpress.sweep.cases import Case, shape_cases
from weightpress.sweep.model_cases import live_cases, model_cases
from weightpress.sweep.results import TuneReport
from weightpress.sweep.tune import Sweep

Shape = Sequence[int]
_OPERATIONS = (None, "encode", "decode", "matmul")


def tune(
    model_or_shapes: Location | torch.nn.Module | Shape | Iterable[Shape],
    format: str | None = None,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    dtype: torch.dtype | None = None,
    activations: str | None = None,
    batch: int | Sequence[int] = (1, 16, 128),
    only: str | None = None,
    fused: bool = False,
    budget: float | None = None,
    target: str | None = None,
    device: torch.device | str | None = None,
    save_code: Location | None = None,
    progress: Callable[[int, int], object] | None = None,
    **options: Any,
) -> TuneReport:
    """Find the fastest configuration of each kernel on this GPU, and keep it for later launches.

    It takes a checkpoint, a packed model, or shapes of weights: (N, K) or (experts, N, K). With a
    `target` such as "sm_90" it needs no GPU, and only compiles.
    """
    if budget is not None and not (isinstance(budget, int | float) and budget > 0):
        raise InputError(f"the budget must be a positive number of seconds, got {budget}")
    if target not in (None, *TARGETS):
        raise InputError(f"unknown target {target!r}; there are {', '.join(TARGETS)}")
    if only not in _OPERATIONS:
        raise InputError(f"only must be encode, decode or matmul, got {only!r}")
    if dtype not in (None, *FLOATS):
        raise InputError(f"dtype must be torch.bfloat16, float16 or float32, got {dtype!r}")
    if importlib.util.find_spec("triton") is None:
        raise BackendError("tune needs the triton package, which is not installed")
    Ms = sorted(set(_sizes([batch] if isinstance(batch, int) else batch, "batch")))

    if is_pipeline(model_or_shapes):
        parts = vars(model_or_shapes).values()
        model_or_shapes = torch.nn.ModuleList(p for p in parts if isinstance(p, torch.nn.Module))
    if isinstance(model_or_shapes, str | os.PathLike):
        at = Address(model_or_shapes, revision, subfolder)
        cases = model_cases(at, format, options, Ms, activations, fused)
    elif revision or subfolder:
        raise InputError("a revision or a subfolder needs a checkpoint")
    elif isinstance(model_or_shapes, torch.nn.Module):
        cases = live_cases(model_or_shapes, Ms, activations, format, options)
    else:
        chosen = make_format(format or "int4", options)
        weights = (Spec(shape, dtype or torch.bfloat16) for shape in _shapes(model_or_shapes))
        cases = [
            case for weight in weights for case in shape_cases(chosen, weight, Ms, activations)
        ]
    sweep = Sweep(
        _select(cases, only, dtype),
        TARGETS[target] if target else None,
        None if device is None else str(device),
        budget or math.inf,
        None if save_code is None else _folder(save_code),
    )
    results = sweep.run(progress or (lambda done, total: None))
    return TuneReport(results, sweep.gpu or None, len(sweep.timers))


def _select(cases: list[Case], only: str | None, dtype: torch.dtype | None) -> list[Case]:
    if dtype:
        cases = [case._replace(x_dtype=dtype) if case.M else case for case in cases]
    if not (cases := [*dict.fromkeys(case for case in cases if only in (None, case.operation))]):
        raise InputError(f"the model has no {only} to tune")
    return cases


def _sizes(given: Any, role: str) -> tuple[int, ...]:
    sizes = tuple(given) if isinstance(given, Iterable) else ()
    if not sizes or not all(type(size) is int and 0 < size < 1 << 31 for size in sizes):
        raise InputError(f"{role} must hold positive integers, got {given!r}")
    return sizes


def _shapes(given: Any) -> list[tuple[int, ...]]:
    items = list(given) if isinstance(given, Iterable) else []
    shapes = [_sizes(s, "a shape") for s in ([items] if items and type(items[0]) is int else items)]
    if not shapes or any(len(shape) not in (2, 3) for shape in shapes):
        raise InputError(
            f"tune needs a model, or shapes (N, K) or (experts, N, K); got {given!r:.80}"
        )
    return shapes


def _folder(location: Location) -> Path:
    folder = Path(path_name(location, "save_code")).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error}") from error
    return folder
