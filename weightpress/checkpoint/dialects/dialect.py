"""What every dialect provides, and the checks that the dialects of other quantizers share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from weightpress.checkpoint.io.source import Json, Source
from weightpress.checkpoint.stored_weight import StoredWeight, place
from weightpress.errors import InputError
from weightpress.planning.names import key_of
from weightpress.planning.plan import ModelWeight
from weightpress.planning.roles import conv1d_weights, is_expert, is_stack
from weightpress.specs import Spec

# The names of tensors that belong to a compressed weight, in any quantizer's checkpoint.
COMPRESSED_PART = re.compile(
    r"(^|\.)(weight_packed|weight_scale(_inv|_2)?|qscale_weight|qweight|qzeros|bitmask|SCB|weight\.absmax)$"
    r"|(proj_|_weight\.)(blocks|scales|scale_inv|weight_scale)$"
)
_UNSUPPORTED = {
    "inputs that are scaled by channel": re.compile(r"\.pre_quant_scale$"),
    "a low-rank correction": re.compile(r"\.svdquant_lora_[ab]$"),
    "scaled activation functions": re.compile(r"\.(act\w*|gelu_impl)\.scales$"),
}
# Names that mean a weight's scales only where the weight is stored as codes.
_OTHER_SCALES = ("scale", "scales", "scale_weight")


class Dialect(ABC):
    """One way to name packed tensors, and to describe them in `quantization_config`."""

    method: ClassVar[str]  # its `quant_method`

    @abstractmethod
    def read(self, source: Source, config: Json) -> list[StoredWeight]:
        """The packed weights. Any tensor that is not part of one is taken to be dense."""


class WritableDialect(Dialect):
    @abstractmethod
    def can_write(self, packed: Sequence[ModelWeight]) -> bool:
        """Whether this dialect can describe these weights, so that its loaders read them right."""

    def misread(self, weights: Sequence[ModelWeight], model: Json) -> str | None:
        """What stock transformers would load wrongly from this dialect, and raise nothing."""
        return None

    def place(self, weight: ModelWeight) -> StoredWeight:
        """Give a packed weight's tensors their names in the file."""
        return place(weight)

    @abstractmethod
    def write_config(self, weights: Sequence[ModelWeight], model: Json) -> Json:
        """The `quantization_config` for all of a model's weights. `model` is its config.json."""

    def loader_warnings(self, weights: Sequence[ModelWeight], model: Json) -> Iterator[str]:
        """Sentences that name the loaders which would refuse or misread the checkpoint."""
        experts = {w.format for w in weights if is_expert(w.name) and len(w.spec.shape) == 2}
        if len(experts - {None}) > 1:
            yield "transformers misreads experts that differ in their formats."
        if None in experts:
            yield "transformers cannot load dense experts beside packed layers."


def is_compressed_part(key: str, specs: Mapping[str, Spec]) -> bool:
    """Whether the tensor belongs to a compressed weight, in any quantizer's checkpoint."""
    module, _, last = key.rpartition(".")
    if last in _OTHER_SCALES and (weight := specs.get(key_of(module, "weight"))):
        return weight.dtype.itemsize == 1 or not weight.dtype.is_floating_point
    return bool(COMPRESSED_PART.search(key))


def find_parts(specs: Mapping[str, Spec], module: str, names: Iterable[str]) -> dict[str, Spec]:
    """The specs of these tensors of a module, which must all be there."""
    if missing := [name for name in names if key_of(module, name) not in specs]:
        raise InputError(f"missing tensor {', '.join(missing)}")
    return {name: specs[key_of(module, name)] for name in names}


def restore_conv1d(packed: list[StoredWeight], source: Source) -> list[StoredWeight]:
    """Other quantizers store a Conv1D layer as [N, K]. Restore the model's [K, N]."""
    flipped = {w.name: w.spec._replace(shape=w.spec.shape[::-1]) for w in packed}
    conv1d = conv1d_weights(flipped, source.config)
    return [
        replace(w, spec=flipped[w.name], transposed=True) if w.name in conv1d else w for w in packed
    ]


def refuse_strays(
    packed: list[StoredWeight], source: Source, method: str, allow_8bit: bool = False
) -> list[StoredWeight]:
    """Return `packed`, but raise if a tensor outside it looks like part of a compressed weight.

    A lone one-byte `.weight` counts as codes without their scales, unless `allow_8bit` is set.
    """
    claimed, names = {key for w in packed for key in w.stored}, {w.name for w in packed}
    for key, spec in source.specs.items():
        if key in claimed:
            continue
        for feature, pattern in _UNSUPPORTED.items():
            if pattern.search(key):
                raise InputError(
                    f"tensor {key} is for {feature}, which weightpress does not implement"
                )
        is_weight = key.endswith(".weight") or is_stack(key, spec)
        codes = is_weight and spec.dtype.itemsize == 1 and not allow_8bit
        if codes or key in names or is_compressed_part(key, source.specs):
            raise InputError(f"tensor {key} ({spec}) is not part of a whole weight in {method}")
    return packed
