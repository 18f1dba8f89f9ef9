"""A dense transformers model that holds two blocks at a time, and reads the others as they run."""

import ctypes
import importlib.util
import platform
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from weightpress.calibration.streams import find_blocks
from weightpress.checkpoint.dialects.manifest import dense_config
from weightpress.checkpoint.io.source import Source
from weightpress.errors import BackendError, InputError, error_context, foreign_errors
from weightpress.planning.architectures import load_config, named_class
from weightpress.planning.hub_kernel_guard import without_hub_kernels
from weightpress.planning.modules import tied_parameters
from weightpress.planning.renaming import Renamer, assemble

_GLIBC = platform.libc_ver()[0] == "glibc"
_HELD_BLOCKS = 2  # the one that a stream leaves, and the one that it enters


def compute_dtype(source: Source, device: torch.device) -> torch.dtype:
    """bf16 if the model has it and the device is fast in it. fp16 could overflow."""
    fast = device.type == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16")
    largest = max(source.specs.values(), key=lambda spec: spec.numel)
    return torch.bfloat16 if fast and largest.dtype == torch.bfloat16 else torch.float32


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return int(importlib.import_module("psutil").virtual_memory().available)  # accelerate needs it


def _build(source: Source, device: torch.device) -> Any:
    """With real buffers, and parameters on meta."""
    if not all(map(importlib.util.find_spec, ("transformers", "accelerate"))):
        raise BackendError(
            'calibration needs transformers: pip install "weightpress[transformers]"'
        )
    accelerate = importlib.import_module("accelerate")
    config = load_config(dense_config(source.config))
    if (model_class := named_class(config)) is None:
        raise InputError("calibration needs `architectures` in config.json to name a known class")
    with (
        foreign_errors("transformers cannot build the model"),
        without_hub_kernels(config, device),
        accelerate.init_empty_weights(include_buffers=False),
    ):
        model = model_class._from_config(config, dtype=compute_dtype(source, device))
    for module in model.modules():
        module._buffers.update(
            {k: b.to(device) for k, b in module._buffers.items() if b is not None}
        )
    return model.eval().requires_grad_(False)


class StreamedModel:
    """What lies outside the blocks, such as the embedding, stays loaded, as do shared weights."""

    def __init__(self, source: Source, device: torch.device) -> None:
        self._source, self._device, self._held = source, device, list[str]()
        with error_context(source.name):
            self.model = model = _build(source, device)
        find, self._tied = Renamer(model).find, tied_parameters(model)
        self.destinations = {name: to for name in source.specs if (to := find(name))}
        self._sources: dict[str, list[str]] = defaultdict(list)
        for name, to in self.destinations.items():
            self._sources[to.parameter].append(name)

        self._blocks: dict[str, list[str]] = {}
        for block in find_blocks(model):
            own = model.get_submodule(block).state_dict(prefix=f"{block}.")
            self._blocks[block] = [name for name in own if name not in self._tied]
            for module in model.get_submodule(block).modules():
                module.register_forward_pre_hook(partial(self._on_call, block))
        self._pinned: set[str] = set()
        inside = {name for names in self._blocks.values() for name in names}
        if not any(
            len(to.converter.target_patterns) > 1
            for to in self.destinations.values()
            if to.converter
        ):
            stored = {n for name in self._sources for n in self._tied.get(name, (name,))}
            self._require(name for name, _ in model.named_parameters() if name not in stored)
        self._load([name for name in model.state_dict() if name not in inside])

    def _require(self, missing: Iterable[str]) -> None:
        if name := next(iter(missing), None):
            raise InputError(f"{self._source.name} lacks {name}, which the model needs to run")

    def _on_call(self, block: str, *_: Any) -> None:
        self.enter(block)

    def enter(self, block: str) -> None:
        """Load the block, if it is one, in the place of the one that was used longest ago."""
        if block not in self._blocks or block in self._pinned or self._held[-1:] == [block]:
            return
        if block in self._held:
            self._held.remove(block)
        else:
            self._keep_only(_HELD_BLOCKS - 1)
            self._load(self._blocks[block])
        self._held.append(block)

    @contextmanager
    def generating(self) -> Iterator[None]:
        """Hold the blocks that fit in half of the free memory, since each token needs them all."""
        self._keep_only(0)
        room = _free_bytes(self._device) // 2
        for block, names in self._blocks.items():
            if (room := room - sum(self._get(name).nbytes for name in names)) < 0:
                break
            self._load(names)
            self._pinned.add(block)
        yield
        self._held += self._pinned
        self._pinned.clear()
        self._keep_only(0)

    def _keep_only(self, count: int) -> None:
        while len(self._held) > count:
            for name in self._blocks[self._held.pop(0)]:
                if isinstance(tensor := self._get(name), torch.nn.Parameter):
                    self._set([name], tensor.to("meta"))
            if _GLIBC:  # which would keep the pages of every block that has passed through
                ctypes.CDLL(None).malloc_trim(0)

    def _get(self, name: str) -> Any:
        owner, _, key = name.rpartition(".")
        return getattr(self.model.get_submodule(owner), key)

    def _set(self, names: Iterable[str], tensor: torch.Tensor) -> None:
        parameter = torch.nn.Parameter(tensor, requires_grad=False)
        for owner, _, key in (name.rpartition(".") for name in names):
            module = self.model.get_submodule(owner)
            setattr(module, key, parameter if key in module._parameters else tensor)

    def _load(self, names: list[str]) -> None:
        for name in (name for name in names if name in self._sources):
            stored = {key: self._source.read(key).to(self._device) for key in self._sources[name]}
            with error_context(f"tensor {self._sources[name][0]}"):
                for key, tensor in assemble(self.model, self.destinations, stored).items():
                    if tensor.shape != (wanted := self._get(key)).shape:
                        raise InputError(
                            f"it is {[*tensor.shape]}, but the model needs {[*wanted.shape]}"
                        )
                    twins = (n for n in self._tied.get(key, ()) if n not in self._sources)
                    self._set([key, *twins], tensor.to(wanted.dtype).contiguous())
        self._require(name for name in names if self._get(name).is_meta)
