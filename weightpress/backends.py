"""Which backend and device a call uses."""

import functools
import importlib.util
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, ParamSpec, TypeVar

import torch

from weightpress.errors import BackendError, InputError

Backend = Literal["auto", "triton", "torch"]

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")


def require_backend(backend: str) -> str:
    if backend not in ("auto", "triton", "torch"):
        raise InputError(f"backend must be 'auto', 'triton' or 'torch', got {backend!r}")
    return backend


def resolve_backend(backend: str, device: torch.device) -> Backend:
    """Choose `triton` or `torch`. If Triton is needed and cannot run, raise: never fall back."""
    if require_backend(backend) == "torch" or (backend == "auto" and device.type != "cuda"):
        return "torch"
    if importlib.util.find_spec("triton") is None:
        raise BackendError(
            "backend 'triton' needs the triton package, which is not installed; use backend 'torch'"
        )
    from weightpress.kernels.common.launch import require_driver

    require_driver(device)
    return "triton"


def launching_on(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` current, because Triton launches on the current GPU and not on the tensors'."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def without_autocast(function: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    """For work on stored weights, whose dtypes autocast would change, or refuse to `cat`."""

    @functools.wraps(function)
    def run(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                with torch.autocast(device, enabled=False):
                    return run(*args, **kwargs)
        return function(*args, **kwargs)

    return run


def resolve_device(device: torch.device | str | None) -> torch.device:
    """The device asked for, if it works; by default a GPU if there is one."""
    if device is None or device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        raise InputError(f"unknown device {device!r}; try cpu, cuda or cuda:1") from None
    try:
        probe = torch.zeros(1, device=chosen)
        probe.item()
    except Exception as error:  # torch raises AssertionError, ImportError and others here
        reason = str(error).strip().partition("\n")[0]
        raise BackendError(f"device {chosen} is not available: {reason}") from None
    return probe.device
