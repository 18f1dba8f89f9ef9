"""A case is one operation on one shape of weight. `build` makes its tensors and its job."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from weightpress.autotune.search import Checker
from weightpress.autotune.space import Config, Job
from weightpress.backends import Backend
from weightpress.formats.base import Format
from weightpress.matmul import dispatch, grouped
from weightpress.matmul.jobs import matmul_job
from weightpress.ops import decode_job, encode_as, encode_job
from weightpress.prepared import prepare
from weightpress.specs import Spec
from weightpress.stacks import padded


class Case(NamedTuple):
    operation: str  # "encode", "decode" or "matmul"
    format: Format
    weight: Spec  # [N, K]; with experts, of one expert
    M: int = 0  # rows of activations, over all experts
    activations: str | None = None
    experts: int = 0
    x_dtype: torch.dtype | None = None  # of the activations, if it is not the weight's

    @property
    def bucket(self) -> int:
        """M as the launch rounds it up. The cases of one bucket share a configuration."""
        return self.M and (grouped.bucket_of if self.experts else dispatch.bucket_of)(self.M)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the kernel is tuned for."""
        return self.x_dtype or self.weight.dtype

    def __str__(self) -> str:
        shape = (self.experts, *self.weight.shape) if self.experts else self.weight.shape
        text = f"{self.format.name} {self.operation} {'x'.join(map(str, shape))}"
        return f"{text} M={self.M}" if self.M else text


def shape_cases(
    format: Format, weight: Spec, batch: Sequence[int], activations: str | None
) -> list[Case]:
    """Encode, decode, and a matmul for each M. The weight is [N, K] or [experts, N, K]."""
    *experts, N, K = weight.shape
    weight = weight._replace(shape=(N, K))
    format.check(weight)
    codecs = [Case(operation, format, weight) for operation in ("encode", "decode")]
    return codecs + [Case("matmul", format, weight, M, activations, sum(experts)) for M in batch]


def largest_of_each_bucket(cases: Iterable[Case]) -> set[Case]:
    """The case with the largest M in each bucket. Its winner is cached for the whole bucket."""
    ascending = sorted(cases, key=lambda case: case.M)
    return set({case._replace(M=case.bucket): case for case in ascending}.values())


class CaseJob(NamedTuple):
    job: Job[Any]
    check: Checker
    dense: Callable[[], object] | None  # the dense matmul that a fused one is compared with


def build(case: Case, device: torch.device | None) -> CaseJob:
    """The case's job on random data. With no device it is cheap, but can only be compiled."""
    generator = torch.Generator(device or "cpu").manual_seed(0)
    if case.operation == "matmul":
        return _build_matmul(case, generator, real=device is not None)
    return _build_codec(case, generator, real=device is not None)


def _example(case: Case, rows: int, generator: torch.Generator, real: bool) -> torch.Tensor:
    """A random weight. Unless the job is `real`, it has at most 128 rows."""
    shape = (rows if real else min(rows, 128), case.weight.shape[1])
    return case.format.example(Spec(shape, case.weight.dtype), generator)


def _build_codec(case: Case, generator: torch.Generator, real: bool) -> CaseJob:
    format, N = case.format, case.weight.shape[0]
    weight = _example(case, N, generator, real)
    if len(weight) < N:
        weight = weight.repeat(-(-N // len(weight)), 1)[:N]
    if case.operation == "encode":
        return CaseJob(*encode_job(format, weight), None)
    return CaseJob(*decode_job(format, format.encode(weight), torch.empty_like(weight)), None)


def _build_matmul(case: Case, generator: torch.Generator, real: bool) -> CaseJob:
    (N, K), dtype = case.weight.shape, case.dtype
    rows = case.experts * padded(N) if case.experts else N
    weight = _example(case, rows, generator, real)
    backend: Backend = "triton" if real and weight.is_cuda else "torch"
    ready = prepare(encode_as(case.format, weight, backend), backend=backend)
    layout = ready._layout  # the schedule depends on N, and the example may have fewer rows
    layout = layout._replace(N=rows, stored=max(layout.stored * rows // layout.N, 1))
    dispatch.check_activations(layout, case.activations)
    x = torch.randn(case.M, K, generator=generator, device=weight.device).to(dtype)
    arguments = (x, None, ready._tensors, layout, case.activations, case.bucket, K % 8 == 0)
    if case.experts:
        chosen = torch.arange(case.M, device=x.device) * case.experts // case.M
        ends = torch.bincount(chosen, minlength=case.experts).cumsum(0).int()
        job, check, _ = matmul_job(*arguments, experts=(ends, N))
        matrices = weight.view(case.experts, -1, K)[:, :N].mT.to(dtype) if real else weight
        return CaseJob(job, check, partial(torch._grouped_mm, x, matrices, ends))

    job, check, _ = matmul_job(*arguments)

    def compile_only(config: Config) -> Any:
        """A candidate that decodes first skips torch's matmul, which would really run."""
        if "DECODE" in config:
            return dispatch.decode(ready._tensors, layout.key, dtype, "triton")
        return job.run(config)

    dense = partial(torch.nn.functional.linear, x, weight.to(dtype))
    return CaseJob(job if real else replace(job, run=compile_only), check, dense)
