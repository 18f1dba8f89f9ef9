"""Opens a checkpoint, dense or compressed, as the weights of its dense model."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from weightpress.backends import Backend
from weightpress.checkpoint.dialects import kv_cache
from weightpress.checkpoint.dialects.gguf.reading import open_gguf
from weightpress.checkpoint.dialects.manifest import our_signature
from weightpress.checkpoint.dialects.registry import quantization_config, read_packed
from weightpress.checkpoint.io.gguf_file import is_gguf
from weightpress.checkpoint.io.source import Address, Json, Location, Source, open_source
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.errors import InputError, error_context
from weightpress.matmul.dispatch import ACTIVATIONS
from weightpress.ops import decode
from weightpress.packed import Packed, wrap
from weightpress.planning.plan import ModelWeight
from weightpress.planning.pruning import Pruning
from weightpress.specs import Spec, Tensors


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    weights: dict[str, StoredWeight]  # in the order of their data
    config: Json  # the quantization_config; the whole config.json is `source.config`
    cache_scales: dict[str, Spec] = field(default_factory=dict)  # which no weight owns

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
    def cast(self) -> object:
        """The dtype that weightpress cast the source to, if any."""
        return (our_signature(self.source.config, self.config) or {}).get("cast")

    @property
    def weight_digests(self) -> Json:
        """Those of the weights that calibration has changed, by name."""
        found = (our_signature(self.source.config, self.config) or {}).get("digests")
        return found if isinstance(found, dict) else {}

    @property
    def digest(self) -> str:
        """A hash of the quantization settings, some of which may lie outside config.json."""
        return hashlib.sha256(ascii(self.config).encode()).hexdigest()[:12]

    def caveats(self, declared_activations: bool = True) -> list[str]:
        """Sentences on how the loaded model differs from the one that the checkpoint describes."""
        weights, caveats = self.weights.values(), [*self.source.caveats]
        if declared_activations:
            for kind in sorted({w.activations for w in weights if w.activations} - {*ACTIVATIONS}):
                caveats.append(
                    f"The checkpoint declares {kind}. weightpress runs its weights on unquantized "
                    "16-bit activations instead."
                )
        if self.cache_scales or kv_cache.is_declared(self.config):
            caveats.append(
                "The checkpoint declares a quantized KV cache. weightpress does not use its "
                "scales, and the cache keeps the model's dtype."
            )
        notes = (w.translation.note for w in weights if w.translation)
        return caveats + [note for note in dict.fromkeys(notes) if note]

    def parts(self, weight: StoredWeight, device: torch.device | str) -> Tensors:
        """A packed weight's tensors, as they are stored."""
        return {part: self.source.read(key).to(device) for part, key in weight.keys.items()}

    def packed(self, weight: ModelWeight, device: torch.device | str = "cpu") -> Packed:
        """A packed weight's tensors, validated."""
        assert weight.format is not None
        stored = self.weights[weight.name]
        tensors = self.parts(stored, device)
        with error_context(f"tensor {weight.name}"):
            if stored.translation:
                tensors = stored.translation.to_format(tensors)
            return wrap(weight.format, tensors, weight.matrix)

    def dense(self, weight: ModelWeight, backend: Backend, device: torch.device) -> torch.Tensor:
        """A weight as the model holds it: on `device` if it is decoded, and else on the CPU."""
        if weight.format is None:
            return self.source.read(weight.name)
        return self.decoder(weight, backend, device)()

    def decoder(
        self, weight: ModelWeight, backend: Backend, device: torch.device
    ) -> Callable[[], torch.Tensor]:
        """Read a packed weight, and return the function that decodes it as the model holds it."""
        stored = self.weights[weight.name]
        if not (own := stored.translation and stored.translation.decode):
            packed = self.packed(weight, device)
            return lambda: weight.orient(decode(packed, backend=backend))
        parts = self.parts(stored, device)

        def decode_as_its_quantizer() -> torch.Tensor:
            out = torch.empty(weight.matrix.shape, dtype=weight.spec.dtype, device=device)
            with error_context(f"tensor {weight.name}"):
                own(parts, out)
            return weight.orient(out)

        return decode_as_its_quantizer


def open_any(src: Location, headers_only: bool = False) -> Source:
    """The files of a checkpoint, in a folder or in GGUF."""
    at = src if isinstance(src, Address) else Address(src)
    return (
        open_gguf(at, headers_only)
        if is_gguf(at.src)
        else open_source(at, headers_only=headers_only)
    )


def open_for_tokenizer(src: Location) -> Source:
    at = src if isinstance(src, Address) else Address(src)
    return open_gguf(replace(at, whole=True), True) if is_gguf(at.src) else open_source(at)


def open_checkpoint(src: Location, *, headers_only: bool = False) -> Checkpoint:
    return checkpoint_of(open_any(src, headers_only))


def checkpoint_of(source: Source) -> Checkpoint:
    config = quantization_config(source)
    packed = read_packed(source, config) if config else []
    owners = {key: weight for weight in packed for key in weight.stored}
    # What `compress` copied from a dense model is the model's own, whatever its name.
    copied = our_signature(source.config, config) is not None and not kv_cache.is_declared(config)
    scales = kv_cache.cache_scales(source, config) if config and not copied else {}
    weights = (
        owners.get(k) or StoredWeight(k, s) for k, s in source.specs.items() if k not in scales
    )
    return Checkpoint(source, {weight.name: weight for weight in weights}, config, scales)


def open_dense(src: Location, *, headers_only: bool = False) -> Source:
    """Open a dense checkpoint. Raises if it is compressed."""
    source = open_any(src, headers_only)
    if config := quantization_config(source):
        raise InputError(
            f"{source.name} is already compressed (quant_method {config.get('quant_method')}), "
            "and a dense model is needed here"
        )
    return source
