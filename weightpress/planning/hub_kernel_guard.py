"""Keeps transformers from downloading kernels from the Hub, and running them, as a model loads."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn
from unittest import mock

import torch

from weightpress.errors import InputError

# Any other implementation names a repository, or may fall back to one.
_BUILT_IN = (None, "eager", "sdpa", "flex_attention", "batched_mm", "grouped_mm")


def _use_built_in_implementations(config: Any) -> None:
    for setting in ("_attn_implementation", "_experts_implementation"):
        if getattr(config, setting, None) not in _BUILT_IN:
            setattr(config, setting, None)
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            _use_built_in_implementations(part)


def _refuse(repository: str, *_: Any, **__: Any) -> NoReturn:
    raise FileNotFoundError(f"the Hub kernel {repository} needs load_model(use_kernels=True)")


@contextmanager
def refusing_downloads() -> Iterator[None]:
    """For models that fetch a kernel as they are imported (GPT-Neo) or built (RWKV).

    They use torch if that fails.
    """
    hub_kernels = importlib.import_module("transformers.integrations.hub_kernels")
    package = sys.modules.get("kernels", hub_kernels)  # some callers go straight to it
    with (
        mock.patch.object(hub_kernels, "get_kernel", _refuse),
        mock.patch.object(package, "get_kernel", _refuse, create=True),
    ):
        yield


@contextmanager
def without_hub_kernels(config: Any, device: torch.device) -> Iterator[None]:
    """Covers what `use_kernels=False` does not: config.json's choices, and the models' own."""
    if config.model_type == "mra" and device.type == "cuda":  # its attention would give zeros
        raise InputError("MRA's attention needs a kernel from the Hub; pass use_kernels=True")
    _use_built_in_implementations(config)
    with refusing_downloads():
        yield
