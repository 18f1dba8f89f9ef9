"""Fuses Llama 4's experts for `decompress`.

Quantizers store them one by one, and transformers reads that only from a quantized checkpoint. In
a dense one it wants the stacks `gate_up_proj` and `down_proj`, each [experts, K, N].
"""

import re
from collections import defaultdict

import torch

from weightpress.checkpoint.reader import Checkpoint
from weightpress.checkpoint.runner.io_workers import IOWorker
from weightpress.checkpoint.runner.output import Locations, WriteWeight
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.errors import InputError
from weightpress.specs import Spec

_NAME = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


class SplitExperts:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._stack_of: dict[str, str] = {}
        self._parts: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        if checkpoint.source.config.get("model_type") in ("llama4", "llama4_text"):
            for match in filter(None, map(_NAME.fullmatch, sorted(checkpoint.weights))):
                stack = f"{match[1]}.{'down' if match[3] == 'down' else 'gate_up'}_proj"
                self._stack_of[match[0]] = stack
                self._parts[stack][int(match[2])].append(match[0])  # "gate" sorts before "up"

    def fuse(self, weights: list[StoredWeight]) -> list[StoredWeight]:
        """The weights, with each stack in the place of its first part."""
        stacks = {name: StoredWeight(name, self._spec_of(name)) for name in self._parts}
        fused = (stacks.get(self._stack_of.get(w.name, ""), w) for w in weights)
        return list({weight.name: weight for weight in fused}.values())

    def _spec_of(self, stack: str) -> Spec:
        experts, weights = self._parts[stack], self._checkpoint.weights
        width = 2 if stack.endswith("gate_up_proj") else 1
        spec, *others = {weights[name].spec for names in experts.values() for name in names}
        whole = all(len(experts.get(number, ())) == width for number in range(len(experts)))
        if others or not whole or len(spec.shape) != 2 or stack in weights:
            raise InputError(f"the parts of {stack} are incomplete, or differ in shape or dtype")
        return Spec((len(experts), spec.shape[1], width * spec.shape[0]), spec.dtype)

    def writer(self, write_other: WriteWeight) -> WriteWeight:
        """Writes a stack one expert at a time, and passes any other weight on."""

        def write(target: StoredWeight, worker: IOWorker, dest: Locations) -> float:
            if target.name not in self._parts:
                return write_other(target, worker, dest)
            checkpoint, location = self._checkpoint, dest[target.name]
            spec = Spec(target.spec.shape[1:], target.spec.dtype)
            for number, names in self._parts[target.name].items():
                with worker.compute_lock:
                    weights = (checkpoint.weights[name] for name in names)
                    parts = (checkpoint.dense(w, worker.backend, worker.device) for w in weights)
                    expert = torch.cat([part.to(worker.device) for part in parts]).T.contiguous()
                offset = location.offset + number * spec.nbytes
                worker.store(location._replace(spec=spec, offset=offset), expert)
            return 0.0

        return write
