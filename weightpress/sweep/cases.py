"""What a sweep covers, and the jobs that run it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from weightpress.autotune.search import Checker
from weightpress.autotune.space import Config, Job
from weightpress.checkpoint import layers
from weightpress.checkpoint.experts import find_blocks
from weightpress.checkpoint.reader import open_checkpoint
from weightpress.checkpoint.request import Request
from weightpress.checkpoint.selection import choose_weights
from weightpress.checkpoint.source import Location
from weightpress.checkpoint.weights import Weight
from weightpress.errors import InputError
from weightpress.formats.base import FLOATS, Format, Spec
from weightpress.matmul import dispatch, grouped
from weightpress.ops import decode_job, encode_as, encode_job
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

    def __str__(self) -> str:
        sizes = "x".join(map(str, (self.experts, *self.weight.shape)[not self.experts :]))
        return f"{self.format.name} {self.operation} {sizes}" + f" M={self.M}" * bool(self.M)


def shape_cases(
    format: Format, weight: Spec, batch: Sequence[int], activations: str | None
) -> list[Case]:
    *experts, N, K = weight.shape
    format.check(weight := weight._replace(shape=(N, K)))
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
    weights, config = list(checkpoint.weights.values()), checkpoint.source.config
    if request:
        dense = replace(checkpoint.source, specs={weight.name: weight.spec for weight in weights})
        weights = choose_weights(dense, request, None).weights

    def kind(weight: Weight) -> str | None:
        return activations or (
            weight.activations if weight.activations in dispatch.ACTIVATIONS else None
        )

    cases, blocks = [], find_blocks(weights).values()
    routed = {weight.name for block in blocks for weight in block.weights}
    families: dict[tuple[str, ...], list[Weight]] = defaultdict(list)
    for weight in weights:
        if weight.format and len(weight.matrix.shape) == 2 and weight.spec.dtype in FLOATS:
            cases += shape_cases(weight.format, weight.matrix, (), None)
            if weight.name not in routed:
                families[layers.sibling_key(weight.name) if fused else (weight.name,)].append(
                    weight
                )
    each = config.get("num_experts_per_tok")
    groups = [(parts, 0, 1) for parts in families.values()] + [
        (
            side[0],
            side[0][0].spec.shape[0] if side[0][0].stacked else len(side),
            each if type(each) is int else 2,
        )
        for block in blocks
        for side in (block.first, block.down)
    ]
    for parts, experts, times in groups:
        first, N = parts[0], sum(part.matrix.shape[0] for part in parts)
        assert first.format is not None
        spec = first.spec._replace(
            shape=(N // (experts if first.stacked else 1), first.matrix.shape[1])
        )
        cases += [
            Case("matmul", first.format, spec, M * times, kind(first), experts) for M in batch
        ]
    if not cases:
        raise InputError(f"{checkpoint.source.name} has no layer to tune; name a --format")
    return list(dict.fromkeys(cases))


def leading(cases: Iterable[Case]) -> Iterator[Case]:
    """Of each bucket, the one whose winner is kept."""
    yield from {c._replace(M=c.bucket): c for c in sorted(cases, key=lambda c: c.M)}.values()


class Built(NamedTuple):
    job: Job[Any]
    check: Checker
    dense: Callable[[], object] | None  # what a matmul competes with


def build(case: Case, device: torch.device | None) -> Built:
    """With no device the job is only fit to be compiled, and is much cheaper to make."""
    format, (N, K), dtype = case.format, case.weight.shape, case.weight.dtype
    generator = torch.Generator(device or "cpu").manual_seed(0)
    if case.operation != "matmul":
        weight = format.example(Spec((N if device else min(N, 128), K), dtype), generator)
        weight = weight if len(weight) >= N else weight.repeat(-(-N // len(weight)), 1)[:N]
        if case.operation == "encode":
            return Built(*encode_job(format, weight), None)
        return Built(*decode_job(format, format.encode(weight), torch.empty_like(weight)), None)

    rows = case.experts * padded(N) or N
    weight = format.example(Spec((rows if device else min(rows, 128), K), dtype), generator)
    ready = prepare(encode_as(format, weight, "auto" if device else "torch"))
    layout = ready._layout
    layout = layout._replace(N=rows, stored=max(layout.stored * rows // layout.N, 1))
    dispatch.check_activations(layout, case.activations)
    x = torch.randn(case.M, K, generator=generator, device=weight.device).to(
        dtype := case.tokens or dtype
    )
    if case.experts:
        chosen = torch.arange(case.M, device=x.device) * case.experts // case.M
        ends = torch.bincount(chosen, minlength=case.experts).cumsum(0).int()
        call = grouped.Call(
            x, ends, None, ready._tensors, layout.key, N, case.activations, "triton"
        )
        job, check, _ = grouped.grouped_job(call, case.bucket, K % 8 == 0)
        matrices = weight.view(case.experts, -1, K)[:, :N].mT.to(dtype) if device else weight
        return Built(job, check, partial(torch._grouped_mm, x, matrices, ends))

    arguments = (ready._tensors, layout, case.activations, case.bucket, K % 8 == 0)
    job, check, _ = dispatch.matmul_job(x, None, *arguments)
    if device is None:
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
