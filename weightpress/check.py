"""`weightpress check`: compares every kernel with its reference, on this machine's device."""

import copy
import importlib.metadata
import importlib.util
import os
import platform
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from weightpress._version import __version__
from weightpress.autotune.search import JunkAllocations
from weightpress.backends import Backend, resolve_backend, resolve_device
from weightpress.bits import same_bits, same_tensors
from weightpress.calibration.solver.inner_loops import score_scales, solve_block
from weightpress.checkpoint.report import relative_error
from weightpress.compat.paddle import weight_quantize
from weightpress.errors import BackendError
from weightpress.formats.base import Format
from weightpress.formats.lossless import Lossless
from weightpress.formats.registry import FORMATS, all_variants, make_format
from weightpress.formats.rowwise import Rowwise
from weightpress.matmul import linear
from weightpress.matmul.dispatch import ACTIVATIONS
from weightpress.nn.embedding import Embedding, EmbeddingBag
from weightpress.ops import decode, encode_as
from weightpress.packed import Packed
from weightpress.prepared import prepare
from weightpress.prune._masks import block_norm_mask
from weightpress.quant.elements import E2M1, FP8, INT, NF4, ElementType
from weightpress.specs import Spec, Tensors
from weightpress.sweep.precompile import precompile

# Aligned rows, ragged ones and very long ones take different kernels or paths through them.
_WEIGHTS = (
    Spec((130, 256), torch.bfloat16),
    Spec((19, 301), torch.float16),
    Spec((1, 33024), torch.float32),
)
_PACKAGES = ("torch", "triton", "numpy", "safetensors", "transformers", "compressed-tensors")


class Comparison(NamedTuple):
    """One kernel's output against the reference. The field names are the keys of `--json`."""

    format: str
    operation: str
    weight: str
    problem: str | None


class Check(NamedTuple):
    """A group of comparisons. It is picklable, so that other processes can compile for it."""

    subject: str
    default: bool  # whether the format has its default options
    run: Callable[[torch.device], list[Comparison]]

    def dry_run(self) -> None:
        self.run(torch.device("cpu"))


def all_checks() -> list[Check]:
    defaults = [cls() for cls in FORMATS.values()]
    matmuls = [Check(f"{f} linear", True, partial(_check_matmuls, f)) for f in defaults]
    codecs = [
        Check(f"{format} {spec}", format == type(format)(), partial(_check_codecs, format, spec))
        for format in all_variants()
        for spec in _WEIGHTS
    ]
    others = Check("pruning and embeddings", True, _check_others)
    return [*matmuls, others, Check("calibration", True, _check_solver), *codecs]


def check_kernels(
    device: str | None, progress: Callable[[int, int], object]
) -> tuple[dict[str, str], list[Comparison]]:
    """The versions that a bug report needs, and the result of every comparison."""
    chosen = resolve_device(device)
    versions = describe_machine(chosen)
    try:
        versions["kernels run on"] = _start_driver(chosen)
    except BackendError as error:
        return versions, [Comparison("all", "launch", f"on {chosen}", str(error))]

    checks, comparisons = all_checks(), []
    total = 2 * len(checks)  # each check is compiled, then run
    precompile([c.dry_run for c in checks], chosen, progress=lambda done, _: progress(done, total))
    for done, check in enumerate(checks, len(checks) + 1):
        comparisons += check.run(chosen)
        progress(done, total)
    return versions, comparisons


def describe_machine(device: torch.device) -> dict[str, str]:
    versions = {"weightpress": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = "not installed"
    versions["platform"] = platform.platform()
    versions["device"] = str(device)
    if device.type == "cuda":
        versions["gpu"] = torch.cuda.get_device_name(device)
        versions["gpu runtime"] = str(torch.version.hip or torch.version.cuda)
    return versions


def _start_driver(device: torch.device) -> str:
    """Make Triton ready to launch, in its interpreter if there is no GPU, and name its driver."""
    # Triton reads the variable on import. Once imported, it may have a driver from a plugin.
    if device.type == "cpu" and "triton" not in sys.modules:
        os.environ.setdefault("TRITON_INTERPRET", "1")
    resolve_backend("triton", device)
    from weightpress.kernels.common.launch import describe_driver

    return describe_driver()


def _compare(
    subject: object,
    operation: str,
    weight: torch.Tensor,
    run: Callable[[Any, torch.device], Any],
    device: torch.device,
    agree: Callable[[Any, Any], bool] = same_bits,
) -> Comparison:
    """Compare `run("triton", device)` with `run("torch", cpu)`."""
    try:
        with JunkAllocations():
            right = agree(run("triton", device), run("torch", torch.device("cpu")))
        problem = None if right else "differs from the reference"
    except Exception as error:  # one broken kernel must not hide the state of the others
        problem = f"{type(error).__name__}: {error}"
    return Comparison(str(subject), operation, str(Spec.of(weight)), problem)


def _check_codecs(format: Format, spec: Spec, device: torch.device) -> list[Comparison]:
    weight = format.example(spec, torch.Generator().manual_seed(0))
    packed = encode_as(format, weight, "torch")

    def encodes(backend: str, device: torch.device) -> Tensors:
        return encode_as(format, weight.to(device), backend).tensors

    def decodes(backend: Backend, device: torch.device) -> torch.Tensor:
        return decode(packed.to(device), backend=backend)

    return [
        _compare(format, "encode", weight, encodes, device, same_tensors),
        _compare(format, "decode", weight, decodes, device),
    ]


def _check_matmuls(format: Format, device: torch.device) -> list[Comparison]:
    generator = torch.Generator().manual_seed(0)
    weight = format.example(Spec((128, 576), torch.bfloat16), generator)
    packed = encode_as(format, weight, "torch")
    x = torch.randn(130, weight.shape[1], generator=generator)  # some formats need a larger K

    # A dry run overwrites the tensors that it launches on, so this works on a copy.
    def prepares(backend: Backend, device: torch.device) -> Tensors:
        return prepare(copy.deepcopy(packed).to(device), backend=backend)._parts

    def multiplies(
        M: int, kind: str | None, backend: Backend, device: torch.device
    ) -> torch.Tensor:
        ready, tokens = prepare(packed, backend="torch").to(device), x[:M].to(device, weight.dtype)
        return linear(tokens, ready, activations=kind, backend=backend).cpu()

    def near(y: torch.Tensor, expected: torch.Tensor) -> bool:
        return relative_error(y, expected) < 8e-3

    element = prepare(packed)._layout.element
    calls: list[tuple[int, str | None]] = [(1, None), (130, None)]
    calls += [(3, kind) for kind in ("int8", "fp8") if element in ACTIVATIONS[kind]]
    comparisons = [_compare(format, "prepare", weight, prepares, device, same_tensors)]
    for M, kind in calls:
        name, run = f"linear, M = {M}, {kind or 'bf16'}", partial(multiplies, M, kind)
        comparisons.append(_compare(format, name, weight, run, device, near))
    return comparisons


def _check_others(device: torch.device) -> list[Comparison]:
    """The kernels that no format's encode, decode or matmul reaches."""
    data = torch.randn(32, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    pruned = encode_as(Rowwise(mask=data[:, 0] > 0), data, "torch")
    rounded = encode_as(make_format("int4", {"group_size": 32}), data, "torch")
    exact, ids = encode_as(Lossless(), data, "torch"), torch.arange(32).view(4, 8)

    def masks(backend: Backend, device: torch.device) -> torch.Tensor:
        return block_norm_mask(data.to(device), 0.5, (2, 4), 3, "L2", backend)

    def embeds(layer: Any, table: Packed, backend: Backend, device: torch.device) -> Any:
        return layer(table.to(device), backend=backend)(ids.to(device))

    def arranges(backend: Backend, device: torch.device) -> torch.Tensor:
        return weight_quantize(data.view(torch.int8).to(device), "w4a8", backend=backend)[0]

    return [
        _compare("block-norm pruning", "mask", data, masks, device),
        _compare("embeddings", "look-up", data, partial(embeds, Embedding, pruned), device),
        _compare("embeddings", "lossless look-up", data, partial(embeds, Embedding, exact), device),
        _compare("embeddings", "int4 look-up", data, partial(embeds, Embedding, rounded), device),
        _compare("embeddings", "bags", data, partial(embeds, EmbeddingBag, pruned), device),
        _compare("compat.paddle", "w4a8", data, arranges, device),
    ]


def _check_solver(device: torch.device) -> list[Comparison]:
    columns, sizes = torch.randn(2, 2, 32, 24, generator=torch.Generator().manual_seed(0))
    coupling = columns @ columns.mT / 500

    def scores(element: ElementType, backend: Backend, device: torch.device) -> torch.Tensor:
        w, steps = columns.to(device), (sizes.abs().to(device) + 1) / 8
        return score_scales(element, w, steps[:, :, 0], steps[None, :, :2], None, 16, backend)

    def solves(element: ElementType, backend: Backend, device: torch.device) -> torch.Tensor:
        w, steps = columns.to(device), (sizes.abs().to(device) + 1) / 8
        return solve_block(element, w, coupling.to(device), steps, None, None, backend)

    return [
        _compare(f"calibration, {element.name}", name, columns, partial(run, element), device)
        for element in (INT[4], E2M1, NF4, FP8)
        for name, run in (("scale search", scores), ("column solve", solves))
    ]
