"""Opens a checkpoint, dense or compressed, as the weights of its dense model."""

import hashlib
from dataclasses import dataclass

import torch

from weightpress.backends import Backend
from weightpress.checkpoint.dialects.manifest import our_signature
from weightpress.checkpoint.dialects.registry import quantization_config, read_packed
from weightpress.checkpoint.io.source import Json, Location, Source, open_source
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.errors import InputError, error_context
from weightpress.ops import decode
from weightpress.packed import Packed, wrap
from weightpress.planning.plan import ModelWeight
from weightpress.planning.pruning import Pruning


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    weights: dict[str, StoredWeight]  # in the order of their data
    config: Json  # the quantization_config; the whole config.json is `source.config`

    @property
    def ours(self) -> bool:
        """Whether weightpress encoded the weights, so that `verify` can expect the same bytes."""
        return our_signature(self.source.config, self.config) is not None

    @property
    def pruning(self) -> Pruning | None:
        """The pruning that weightpress applied before it encoded the weights, if any."""
        amount = (our_signature(self.source.config, self.config) or {}).get("prune")
        return None if amount is None else Pruning.parse(amount)

    @property
    def digest(self) -> str:
        """A hash of the quantization settings, some of which may lie outside config.json."""
        return hashlib.sha256(ascii(self.config).encode()).hexdigest()[:12]

    def packed(self, weight: ModelWeight, device: torch.device | str = "cpu") -> Packed:
        """A packed weight's tensors, validated."""
        assert weight.format is not None
        keys = self.weights[weight.name].keys
        tensors = {part: self.source.read(key).to(device) for part, key in keys.items()}
        with error_context(f"tensor {weight.name}"):
            return wrap(weight.format, tensors, weight.matrix)

    def dense(self, weight: ModelWeight, backend: Backend, device: torch.device) -> torch.Tensor:
        """A weight as the model holds it: on `device` if it is decoded, and else on the CPU."""
        if weight.format is None:
            return self.source.read(weight.name)
        return weight.orient(decode(self.packed(weight).to(device), backend=backend))


def open_checkpoint(src: Location, *, headers_only: bool = False) -> Checkpoint:
    source = open_source(src, headers_only=headers_only)
    config = quantization_config(source)
    packed = read_packed(source, config) if config else []
    owners = {key: weight for weight in packed for key in weight.stored}
    weights = (owners.get(key) or StoredWeight(key, spec) for key, spec in source.specs.items())
    return Checkpoint(source, {weight.name: weight for weight in weights}, config)


def open_dense(src: Location, *, headers_only: bool = False) -> Source:
    """Open a dense checkpoint. Raises if it is compressed."""
    source = open_source(src, headers_only=headers_only)
    if config := quantization_config(source):
        raise InputError(
            f"{source.name} is already compressed (quant_method {config.get('quant_method')}), "
            "and a dense model is needed here"
        )
    return source
