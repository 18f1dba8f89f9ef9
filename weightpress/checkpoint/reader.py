"""Opens a checkpoint, dense or compressed, as the weights of its dense model."""

from dataclasses import dataclass

import torch

from weightpress.backends import Backend
from weightpress.checkpoint import ct, native
from weightpress.checkpoint.pruning import Pruning
from weightpress.checkpoint.source import Json, Location, Source, open_source
from weightpress.checkpoint.weights import Weight, naming
from weightpress.errors import InputError
from weightpress.ops import decode
from weightpress.packed import Packed, wrap

CONFIG_KEYS = ("quantization_config", "compression_config", "sparsity_config")
PRODUCER = "weightpress"
COPIED_BY = "copied_by"  # signs an output in which nothing could be compressed
_TELLTALES = ("weight_packed", "weight_scale", "weight_scale_inv", "qweight", "bitmask")


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    weights: dict[str, Weight]  # in the order of their data
    ours: bool  # whether weightpress compressed it
    config: Json  # its quantization_config

    @property
    def pruning(self) -> Pruning | None:
        """What `compress` did to the packed weights before it encoded them."""
        producer = self.config.get("producer")
        amount = producer.get("prune") if self.ours and isinstance(producer, dict) else None
        return None if amount is None else Pruning.parse(amount)

    def packed(self, weight: Weight) -> Packed:
        """A packed weight's validated tensors, on the CPU."""
        assert weight.format is not None
        tensors = {part: self.source.slots[key].read() for part, key in weight.keys.items()}
        with naming(f"tensor {weight.name}"):
            return wrap(weight.format, tensors, weight.matrix)

    def dense(self, weight: Weight, backend: Backend, device: torch.device) -> torch.Tensor:
        """A weight as its model holds it: decoded on `device`, or else read to the CPU."""
        if weight.format is None:
            return self.source.slots[weight.name].read()
        return weight.orient(decode(self.packed(weight).to(device), backend=backend))


def dense_config(source: Source) -> Json:
    """config.json without its account of compression."""
    return {
        key: value for key, value in source.config.items() if key not in (*CONFIG_KEYS, COPIED_BY)
    }


def open_checkpoint(src: Location, *, headers_only: bool = False) -> Checkpoint:
    source = open_source(src, headers_only=headers_only)
    config = _quantization_config(source)
    method = config.get("quant_method")
    with naming(source.name):
        if not config:
            packed = []
        elif method == native.METHOD:
            packed = native.read(source, config)
        elif method == ct.METHOD:
            packed = ct.read(source, config)
            if not headers_only:
                packed = [ct.exact_spec(weight, source) for weight in packed]
        else:
            raise InputError(f"weightpress cannot read the quant_method {method!r}")

    owners = {key: weight for weight in packed for key in weight.stored}
    weights = {}
    for key, spec in source.specs.items():
        weight = owners.get(key) or Weight.dense(key, spec)
        weights[weight.name] = weight
    producer = config.get("producer") if config else source.config.get(COPIED_BY)
    signed = isinstance(producer, dict) and producer.get("name") == PRODUCER
    return Checkpoint(source, weights, signed or method == native.METHOD, config)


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
    if sparsity := source.config.get("sparsity_config"):  # where the earliest releases put it
        config = {"sparsity_config": sparsity, **config}
    if sparsity := config.get("sparsity_config"):
        config = {"quant_method": ct.METHOD, **config}
        says_dense = isinstance(sparsity, dict) and sparsity.get("format", "dense") == "dense"
        if says_dense and config["quant_method"] == ct.METHOD and not config.get("config_groups"):
            config = {}
    for key in () if config else source.specs:
        if key.rpartition(".")[2] in _TELLTALES or native.is_packed(source, key):
            raise InputError(
                f"{source.name}: tensor {key} belongs to a compressed weight, but no config.json "
                "has a quantization_config to say how it is stored"
            )
    return config
