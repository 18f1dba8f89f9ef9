"""Opens a checkpoint, dense or compressed, as the weights of its dense model."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from weightpress.backends import Backend
from weightpress.checkpoint.dialects import (
    bitsandbytes,
    compressed_tensors,
    gptq_awq,
    native,
    vendors,
)
from weightpress.checkpoint.dialects.settings import refuse_features
from weightpress.checkpoint.io.source import Json, Location, Source, open_source
from weightpress.checkpoint.io.tensorfile import TensorLocation
from weightpress.checkpoint.weights import StoredWeight, naming
from weightpress.errors import InputError
from weightpress.ops import decode
from weightpress.packed import Packed, wrap
from weightpress.planning import roles
from weightpress.planning.pruning import Pruning

CONFIG_KEYS = ("quantization_config", "compression_config", "sparsity_config")
PRODUCER = "weightpress"
COPIED_BY = "copied_by"  # signs an output in which nothing could be compressed
_READERS = {
    native.METHOD: native.read,
    compressed_tensors.METHOD: compressed_tensors.read,
    "gptq": gptq_awq.read,
    "awq": gptq_awq.read,
    bitsandbytes.METHOD: bitsandbytes.read,
    "fp8": vendors.read_fp8,
    "mxfp4": vendors.read_mxfp4,
}
# The names of tensors that belong to a compressed weight.
_TELLTALE = re.compile(
    r"(^|\.)(weight_packed|weight_scale(_inv|_2)?|qweight|qzeros|bitmask|SCB|weight\.absmax)$"
    r"|(proj_|_weight\.)(blocks|scales|scale_inv)$"
)
_FEATURES = {
    "a quantized KV cache": re.compile(r"\.(k|v|kv)_scale$"),
    "scaled activation functions": re.compile(r"\.(act\w*|gelu_impl)\.scales$"),
}


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    weights: dict[str, StoredWeight]  # in the order of their data
    ours: bool  # whether weightpress compressed it
    config: Json  # its quantization_config

    @property
    def pruning(self) -> Pruning | None:
        """What `compress` did to the packed weights before it encoded them."""
        producer = self.config.get("producer")
        amount = producer.get("prune") if self.ours and isinstance(producer, dict) else None
        return None if amount is None else Pruning.parse(amount)

    @property
    def digest(self) -> str:
        """Of its settings, which need not all be in config.json."""
        return hashlib.sha256(ascii(self.config).encode()).hexdigest()[:12]

    def packed(
        self,
        weight: StoredWeight,
        read: Callable[[TensorLocation], torch.Tensor] = TensorLocation.read,
    ) -> Packed:
        """A packed weight's validated tensors, by default on the CPU."""
        assert weight.format is not None
        tensors = {part: read(self.source.locations[key]) for part, key in weight.keys.items()}
        with naming(f"tensor {weight.name}"):
            return wrap(weight.format, tensors, weight.matrix)

    def dense(self, weight: StoredWeight, backend: Backend, device: torch.device) -> torch.Tensor:
        """A weight as its model holds it: decoded on `device`, or else read to the CPU."""
        if weight.format is None:
            return self.source.locations[weight.name].read()
        return weight.orient(decode(self.packed(weight).to(device), backend=backend))


def dense_config(source: Source) -> Json:
    """config.json without its account of compression."""
    return {
        key: value for key, value in source.config.items() if key not in (*CONFIG_KEYS, COPIED_BY)
    }


def open_checkpoint(src: Location, *, headers_only: bool = False) -> Checkpoint:
    source = open_source(src, headers_only=headers_only)
    config = _quantization_config(source)
    with naming(source.name):
        packed = _read_packed(source, config, headers_only) if config else []

    owners = {key: weight for weight in packed for key in weight.stored}
    weights = {}
    for key, spec in source.specs.items():
        weight = owners.get(key) or StoredWeight.dense(key, spec)
        weights[weight.name] = weight
    producer = config.get("producer") if config else source.config.get(COPIED_BY)
    signed = isinstance(producer, dict) and producer.get("name") == PRODUCER
    ours = signed or config.get("quant_method") == native.METHOD
    return Checkpoint(source, weights, ours, config)


def _read_packed(source: Source, config: Json, headers_only: bool) -> list[StoredWeight]:
    method = config.get("quant_method")
    if not isinstance(method, str) or method not in _READERS:
        raise InputError(f"weightpress cannot read the quant_method {method!r}")
    refuse_features(config)
    packed = _READERS[method](source, config)
    if method == native.METHOD:
        return packed
    if method != compressed_tensors.METHOD:
        packed = _oriented(packed, source)
    elif not headers_only:
        packed = [compressed_tensors.exact_spec(weight, source) for weight in packed]
    _refuse_strays(source, packed, method)
    return packed


def _oriented(packed: list[StoredWeight], source: Source) -> list[StoredWeight]:
    """These methods store a Conv1D layer as the linear one that it is."""
    turned = {w.name: w.spec._replace(shape=w.spec.shape[::-1]) for w in packed}
    conv1d = roles.conv1d_weights(turned, source.config)
    return [
        replace(w, spec=turned[w.name], transposed=True) if w.name in conv1d else w for w in packed
    ]


def _refuse_strays(source: Source, packed: list[StoredWeight], method: str) -> None:
    """A tensor that no packed weight has claimed passes for a dense one, so it must be that."""
    claimed, names = {key for w in packed for key in w.stored}, {w.name for w in packed}
    for key, spec in source.specs.items():
        if key in claimed:
            continue
        for feature, pattern in _FEATURES.items():
            if pattern.search(key):
                raise InputError(
                    f"tensor {key} is for {feature}, which weightpress does not implement"
                )
        codes = (
            key.endswith(".weight")
            and spec.dtype.itemsize == 1
            and method != compressed_tensors.METHOD
        )
        if codes or key in names or _TELLTALE.search(key):
            raise InputError(f"tensor {key} ({spec}) is not part of a whole weight in {method}")


def open_dense(src: Location, *, headers_only: bool = False) -> Source:
    """A checkpoint that must not be compressed."""
    source = open_source(src, headers_only=headers_only)
    if config := _quantization_config(source):
        raise InputError(
            f"{source.name} is already compressed (quant_method {config.get('quant_method')}), "
            "and a dense model is needed here"
        )
    return source


def _quantization_config(source: Source) -> Json:
    """The config's account of how the weights are compressed; empty if they are not."""
    config = next(filter(None, map(source.config.get, CONFIG_KEYS[:2])), None) or {}
    if not isinstance(config, dict):
        raise InputError(f"{source.name}: quantization_config must be an object, got {config!r}")
    side = gptq_awq.side_config(source)
    if side and config.get("quant_method", side["quant_method"]) == side["quant_method"]:
        config = side | config
    if "load_in_4bit" in config:  # the earliest of these name no method
        config = {"quant_method": bitsandbytes.METHOD, **config}
    if sparsity := source.config.get("sparsity_config"):  # where the earliest releases put it
        config = {"sparsity_config": sparsity, **config}
    if sparsity := config.get("sparsity_config"):
        config = {"quant_method": compressed_tensors.METHOD, **config}
        says_dense = isinstance(sparsity, dict) and sparsity.get("format", "dense") == "dense"
        if (
            says_dense
            and config["quant_method"] == compressed_tensors.METHOD
            and not config.get("config_groups")
        ):
            config = {}
    if config:
        return config
    for key in source.specs:
        if _TELLTALE.search(key) or native.is_packed(source, key):
            raise InputError(
                f"{source.name}: tensor {key} belongs to a compressed weight, but no config.json "
                "has a quantization_config to say how it is stored"
            )
    return {}
