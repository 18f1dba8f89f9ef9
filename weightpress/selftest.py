"""`weightpress check`: every kernel against its reference, on this machine's device."""

import importlib.metadata
import importlib.util
import os
import platform
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch

from weightpress._version import __version__
from weightpress.autotune.search import JunkAllocations
from weightpress.backends import resolve_backend, resolve_device
from weightpress.bits import same_bits, same_tensors
from weightpress.errors import BackendError
from weightpress.formats.base import Format, Spec
from weightpress.formats.registry import all_variants
from weightpress.ops import decode, encode_as

# Aligned rows, ragged ones and very long ones take different kernels or paths through them.
_WEIGHTS = (
    Spec((130, 256), torch.bfloat16),
    Spec((19, 301), torch.float16),
    Spec((1, 33024), torch.float32),
)
_PACKAGES = ("torch", "triton", "numpy", "safetensors", "transformers", "compressed-tensors")


class Outcome(NamedTuple):
    format: str
    operation: str
    weight: str
    problem: str | None


def self_test(
    device: str | None, progress: Callable[[int, int], object]
) -> tuple[dict[str, str], list[Outcome]]:
    """The versions that a bug report needs, and the outcome of every comparison."""
    chosen = resolve_device(device)
    versions = describe_machine(chosen)
    try:
        versions["kernels run on"] = _start_driver(chosen)
    except BackendError as error:
        return versions, [Outcome("all", "launch", f"on {chosen}", str(error))]

    cases = [(format, spec) for format in all_variants() for spec in _WEIGHTS]
    outcomes = []
    for done, (format, spec) in enumerate(cases):
        progress(done, len(cases))
        outcomes += _compare(format, spec, chosen)
    progress(len(cases), len(cases))
    return versions, outcomes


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
    # Triton picks its interpreter as it is imported. If it is loaded already, it may have a driver.
    if device.type == "cpu" and "triton" not in sys.modules:
        os.environ.setdefault("TRITON_INTERPRET", "1")
    resolve_backend("triton", device)
    from weightpress.kernels.launch import describe_driver

    return describe_driver()


def _compare(format: Format, spec: Spec, device: torch.device) -> list[Outcome]:
    weight = format.example(spec, torch.Generator().manual_seed(0))
    expected = encode_as(format, weight, "torch")

    def encodes() -> bool:
        return same_tensors(
            encode_as(format, weight.to(device), "triton").tensors, expected.tensors
        )

    def decodes() -> bool:
        decoded = decode(expected.to(device), backend="triton")
        return same_bits(decoded, decode(expected, backend="torch"))

    outcomes = []
    for operation, agrees in (("encode", encodes), ("decode", decodes)):
        try:
            with JunkAllocations():
                problem = None if agrees() else "differs from the reference"
        except Exception as error:  # one broken kernel must not hide the state of the others
            problem = f"{type(error).__name__}: {error}"
        outcomes.append(Outcome(str(format), operation, str(spec), problem))
    return outcomes
