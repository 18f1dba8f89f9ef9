"""What a sweep covers, and the jobs that run it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from weightpress.autotune.search import Checker
from weightpress.autotune.space import Config, Job
from weightpress.checkpoint.io.source import Location
from weightpress.checkpoint.reader import open_checkpoint
from weightpress.errors import InputError
from weightpress.formats.base import FLOATS, Format, Spec
from weightpress.matmul import dispatch, grouped
from weightpress.matmul.jobs import matmul_job
from weightpress.ops import decode_job, encode_as, encode_job
from weightpress.planning import roles
from weightpress.planning.experts import count_experts, find_blocks
from weightpress.planning.inventory import inventory_of_files
from weightpress.planning.plan import ModelWeight
from weightpress.planning.planner import make_plan
from weightpress.planning.request import Request
from weightpress.prepared import prepare
from weightpress.stacks import padded


class Case(NamedTuple):
    operation: str
    format: Format
    weight: Spec
    M: int = 0  # rows of activations, over all experts
    activations: str | None = None
    experts: int = 0
    tokens: torch.dtype | None = None  # the dtype of activations, if it is not the weight's

    @property
    def bucket(self) -> int:
        """The cases of one bucket share a configuration."""
        return self.M and (grouped.bucket_of if self.experts else dispatch.bucket_of)(self.M)

    @property
    def dtype(self) -> torch.dtype:
        """The one that the kernel is tuned for."""
        return self.tokens or self.weight.dtype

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


def model_cases(
    src: Location,
    request: Request | None,
    batch: Sequence[int],
    activations: str | None,
    fused: bool,
) -> list[Case]:
    """A compressed model's layers in their own formats, or a dense one's as `request` has them."""
    checkpoint = open_checkpoint(src, headers_only=True)
    weights: Sequence[ModelWeight] = list(checkpoint.weights.values())
    config, name = checkpoint.source.config, checkpoint.source.name
    if request:
        inventory = inventory_of_files(name, {w.name: w.spec for w in weights}, config)
        weights = make_plan(inventory, request, None).weights

    def matmuls(parts: list[ModelWeight], experts: int = 0, routes: int = 1) -> list[Case]:
        """Of the matrix that `parts` join into. Each token goes to `routes` experts."""
        first, N = parts[0], sum(part.matrix.shape[0] for part in parts)
        assert first.format is not None
        shape = (N // experts if first.stacked else N, first.matrix.shape[1])
        declared = first.activations if first.activations in dispatch.ACTIVATIONS else None
        spec, kind = Spec(shape, first.spec.dtype), activations or declared
        return [Case("matmul", first.format, spec, M * routes, kind, experts) for M in batch]

    cases, blocks = [], find_blocks(weights).values()
    routed = {weight.name for block in blocks for weight in block.weights}
    families: dict[tuple[str, ...], list[ModelWeight]] = defaultdict(list)
    for weight in weights:
        if weight.format and len(weight.matrix.shape) == 2 and weight.spec.dtype in FLOATS:
            cases += shape_cases(weight.format, weight.matrix, (), None)
            if weight.name not in routed:
                key = roles.sibling_key(weight.name) if fused else (weight.name,)
                families[key].append(weight)
    for parts in families.values():
        cases += matmuls(parts)
    routes = config.get("num_experts_per_tok")
    for block in blocks:
        for side in (block.first, block.down):
            cases += matmuls(side[0], count_experts(side), routes if type(routes) is int else 2)
    if not cases:
        raise InputError(f"{checkpoint.source.name} has no layer to tune; name a --format")
    return list(dict.fromkeys(cases))


def leading(cases: Iterable[Case]) -> set[Case]:
    """Of each bucket the case with the largest M, whose winner is kept."""
    ascending = sorted(cases, key=lambda case: case.M)
    return set({case._replace(M=case.bucket): case for case in ascending}.values())


class Built(NamedTuple):
    job: Job[Any]
    check: Checker
    dense: Callable[[], object] | None  # what a matmul competes with


def build(case: Case, device: torch.device | None) -> Built:
    """With no device the job is only fit to be compiled, and is much cheaper to make."""
    generator = torch.Generator(device or "cpu").manual_seed(0)
    if case.operation == "matmul":
        return _build_matmul(case, generator, real=device is not None)
    return _build_codec(case, generator, real=device is not None)


def _example(case: Case, rows: int, generator: torch.Generator, real: bool) -> torch.Tensor:
    shape = (rows if real else min(rows, 128), case.weight.shape[1])
    return case.format.example(Spec(shape, case.weight.dtype), generator)


def _build_codec(case: Case, generator: torch.Generator, real: bool) -> Built:
    format, N = case.format, case.weight.shape[0]
    weight = _example(case, N, generator, real)
    if len(weight) < N:
        weight = weight.repeat(-(-N // len(weight)), 1)[:N]
    if case.operation == "encode":
        return Built(*encode_job(format, weight), None)
    return Built(*decode_job(format, format.encode(weight), torch.empty_like(weight)), None)


def _build_matmul(case: Case, generator: torch.Generator, real: bool) -> Built:
    (N, K), dtype = case.weight.shape, case.dtype
    rows = case.experts * padded(N) if case.experts else N
    weight = _example(case, rows, generator, real)
    ready = prepare(encode_as(case.format, weight, "auto" if real else "torch"))
    layout = ready._layout  # which must claim all rows, though the example may have fewer
    layout = layout._replace(N=rows, stored=max(layout.stored * rows // layout.N, 1))
    dispatch.check_activations(layout, case.activations)
    x = torch.randn(case.M, K, generator=generator, device=weight.device).to(dtype)
    arguments = (x, None, ready._tensors, layout, case.activations, case.bucket, K % 8 == 0)
    if case.experts:
        chosen = torch.arange(case.M, device=x.device) * case.experts // case.M
        ends = torch.bincount(chosen, minlength=case.experts).cumsum(0).int()
        job, check, _ = matmul_job(*arguments, experts=(ends, N))
        matrices = weight.view(case.experts, -1, K)[:, :N].mT.to(dtype) if real else weight
        return Built(job, check, partial(torch._grouped_mm, x, matrices, ends))

    job, check, _ = matmul_job(*arguments)
    if not real:
        job = replace(job, run=partial(_without_cublas, job.run, ready._tensors, layout.key, dtype))
    return Built(job, check, partial(torch.nn.functional.linear, x, weight.to(dtype)))


def _without_cublas(
    run: Callable[[Config], Any],
    tensors: list[torch.Tensor],
    key: str,
    dtype: torch.dtype,
    config: Config,
) -> Any:
    return dispatch.decode(tensors, key, dtype, "triton") if "DECODE" in config else run(config)
