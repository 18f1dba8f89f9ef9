"""`encode_as` and `decode`: check the arguments, then run the reference or a tuned kernel."""

from collections.abc import Callable
from functools import cache, partial

import torch

from weightpress.autotune.lookup import choose
from weightpress.autotune.search import Checker
from weightpress.autotune.space import Config, Job, Result
from weightpress.backends import Backend, launching_on, resolve_backend, without_autocast
from weightpress.bits import as_integers, same_bits, same_tensors
from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.packed import Packed, require_dtype, require_tensor
from weightpress.specs import Spec, Tensors

Fill = Callable[[torch.Tensor], None]  # a reference that writes its result into the argument


@without_autocast
def encode_as(
    format: Format, weight: torch.Tensor, backend: str, check_finite: bool = True
) -> Packed:
    """Encode a weight by rounding to nearest."""
    weight = require_tensor(weight, "weight")
    spec = Spec.of(weight)
    format.check(spec)
    if resolve_backend(backend, weight.device) == "triton" and weight.numel():
        tensors = run_job(*encode_job(format, weight))
    else:
        tensors = format.encode(weight)
    if check_finite:
        format.check_finite(weight, tensors)
    return Packed(format, tensors, spec)


@without_autocast
def decode(
    packed: Packed,
    *,
    dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """The dense weight, in `out` if given. `dtype` defaults to out's, else to the encoded one."""
    if not isinstance(packed, Packed):
        raise InputError(f"decode needs a Packed, got {type(packed).__name__}")
    format, tensors = packed._format, packed._tensors
    backend = resolve_backend(backend, packed.device)
    if dtype is None:
        dtype = packed.dtype if out is None else require_tensor(out, "out").dtype
    format.check_output(require_dtype(dtype))
    if out is None:
        target = out = torch.empty(packed.shape, dtype=dtype, device=packed.device)
    else:
        target = _require_output(out, Spec(tuple(packed.shape), dtype), packed.device)

    if target.numel() and backend == "triton":
        run_job(*decode_job(format, tensors, target))
    elif target.numel():
        format.decode(tensors, target)
    return out


def encode_job(format: Format, weight: torch.Tensor) -> tuple[Job[Tensors], Checker]:
    """The kernels' job, and the function that compares one of its runs with the reference."""
    job = format.encoder(weight)

    def reference() -> Tensors:
        tensors = format.encode(weight)
        format.check_finite(weight, tensors)
        return tensors

    return job, _checker(job.run, reference, same_tensors)


def decode_job(
    format: Format, tensors: Tensors, out: torch.Tensor
) -> tuple[Job[torch.Tensor], Checker]:
    """As `encode_job`, for a decoder that fills `out`."""
    job = format.decoder(tensors, out)
    return job, _fill_checker(job, out, partial(format.decode, tensors))


def run_exact(job: Job[torch.Tensor], reference: Callable[[], torch.Tensor]) -> torch.Tensor:
    """Run a job that must return what `reference` would."""
    return run_job(job, _checker(job.run, reference, same_bits))


def run_into(job: Job[torch.Tensor], out: torch.Tensor, fill: Fill) -> None:
    """Run a job that must write to `out` what the reference `fill` would."""
    run_job(job, _fill_checker(job, out, fill))


def _fill_checker(job: Job[torch.Tensor], out: torch.Tensor, fill: Fill) -> Checker:
    def reference() -> torch.Tensor:
        expected = torch.empty_like(out)
        fill(expected)
        return expected

    def run(config: Config) -> torch.Tensor:
        as_integers(out).fill_(0x5A)  # or the last candidate's output would pass for this one's
        return job.run(config)

    return _checker(run, reference, same_bits)


def _checker(
    run: Callable[[Config], Result],
    reference: Callable[[], Result],
    same: Callable[[Result, Result], bool],
) -> Checker:
    """Whether a configuration's result equals the reference's, which is computed on first use."""
    expected = cache(reference)
    return lambda config: same(expected(), run(config))


def run_job(job: Job[Result], check: Checker) -> Result:
    """Run a job in its tuned configuration. `check` is called only if that takes a search."""
    with launching_on(job.device):
        return job.run(choose(job, check))


def _require_output(out: torch.Tensor, spec: Spec, device: torch.device) -> torch.Tensor:
    """`out` outside autograd, if a decoder can write each of its elements separately."""
    target = require_tensor(out, "out")
    if Spec.of(target) != spec or target.device != device:
        raise InputError(f"out must be {spec} on {device}, got {Spec.of(out)} on {out.device}")
    if out.is_conj() or out.is_neg():
        raise InputError("out must own its values, got a conjugated or negated view")
    reach = 0
    for stride, size in sorted(zip(target.stride(), target.shape, strict=True)):
        if size > 1 and stride <= reach and target.numel():
            raise InputError(f"out must not overlap itself, got strides {list(target.stride())}")
        reach += stride * (size - 1)
    return target
