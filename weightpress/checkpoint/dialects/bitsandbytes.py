"""bitsandbytes checkpoints: nf4, which is also written, fp4 and int8."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from weightpress.bits import round_into, tiles
from weightpress.checkpoint.dialects import bitsandbytes_fp4, dialect
from weightpress.checkpoint.dialects.compressed_tensors.stock_transformers import StockTransformers
from weightpress.checkpoint.dialects.module_patterns import dense_modules, ignore_list
from weightpress.checkpoint.dialects.settings import model_dtype
from weightpress.checkpoint.io.source import Json, Source
from weightpress.checkpoint.stored_weight import StoredWeight, Translation, place
from weightpress.errors import InputError, error_context
from weightpress.formats.int8_plain import Int8Plain
from weightpress.formats.nf4 import NESTED, STATE, Nf4, read_state
from weightpress.planning.names import key_of
from weightpress.planning.plan import ModelWeight
from weightpress.planning.roles import is_expert
from weightpress.specs import FLOATS, Spec, Tensors, dtype_name

# The tensor that marks a packed module, and tells its kind.
_MARK = re.compile(r"(?:(.*)\.)?(SCB|weight\.quant_state\.bitsandbytes__(nf4|fp4))")


class Bitsandbytes(dialect.WritableDialect):
    method = "bitsandbytes"

    def read(self, source: Source, config: Json) -> list[StoredWeight]:
        weights, dtype = [], model_dtype(source.config, config)
        for key in source.specs:
            if found := _MARK.fullmatch(key):
                module, kind = found[1] or "", found[3] or "int8"
                with error_context(f"module {module}"):
                    _require_declared(kind, config)
                    if kind == "int8":
                        weights.append(_read_8bit(source, module, dtype))
                    else:
                        weights.append(_read_4bit(source, module, dtype, kind))
        return dialect.refuse_strays(dialect.restore_conv1d(weights, source), source, self.method)

    def can_write(self, packed: Sequence[ModelWeight]) -> bool:
        return isinstance(packed[0].format, Nf4) and len({w.format for w in packed}) == 1

    def write_config(self, weights: Sequence[ModelWeight], model: Json) -> Json:
        patterns = [name.removeprefix("re:") for name in ignore_list(weights, model)]
        return {
            "quant_method": self.method,
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": False,
            "bnb_4bit_compute_dtype": dtype_name(next(w.spec.dtype for w in weights if w.format)),
            "bnb_4bit_quant_storage": "uint8",
            "llm_int8_skip_modules": sorted({*dense_modules(weights), *patterns}),
        }

    def misread(self, weights: Sequence[ModelWeight], model: Json) -> str | None:
        return StockTransformers(weights, model).drops_stacks()

    def loader_warnings(self, weights: Sequence[ModelWeight], model: Json) -> Iterator[str]:
        yield from super().loader_warnings(weights, model)
        if any(weight.format and is_expert(weight.name) for weight in weights):
            yield "transformers cannot load experts in nf4."
        if any(weight.format and weight.name.endswith(".wo.weight") for weight in weights):
            yield r"transformers needs T5's wo layers dense beside nf4; add --ignore '\.wo$'."
        yield "vLLM has no method of its own for bitsandbytes checkpoints."


def _require_declared(kind: str, config: Json) -> None:
    if (in_8bit := bool(config.get("load_in_8bit"))) != (kind == "int8"):
        raise InputError(f"it is stored in {kind}, but load_in_8bit is {in_8bit}")
    if kind != "int8" and (declared := config.get("bnb_4bit_quant_type") or kind) != kind:
        raise InputError(f"it is stored in {kind}, not in the bnb_4bit_quant_type {declared!r}")


def _read_4bit(source: Source, module: str, dtype: torch.dtype, kind: str) -> StoredWeight:
    """A weight's shape is stored in a tensor, so from headers alone it is [1, N * K]."""
    state = STATE.removesuffix("nf4") + kind
    names = [state if name == STATE else name for name in Nf4().specs(Spec((0, 0), dtype))]
    names += [name for name in NESTED if key_of(module, name) in source.specs]
    parts = dialect.find_parts(source.specs, module, names)
    format, spec = Nf4(), Spec((1, 2 * parts["weight"].nbytes), dtype)
    if key_of(module, state) in source.paths:
        format, spec = _parse_state(read_state(source.read(key_of(module, state))), spec)
    weight = place(ModelWeight(key_of(module, "weight"), spec, format, parts=parts))
    return weight if kind == "nf4" else bitsandbytes_fp4.as_fp8(weight, format)


def _read_8bit(source: Source, module: str, dtype: torch.dtype) -> StoredWeight:
    """LLM.int8's codes [N, K], with each row's largest magnitude in `SCB`."""
    marked = key_of(module, "weight_format") in source.specs
    parts = dialect.find_parts(source.specs, module, ["weight", "SCB", *["weight_format"] * marked])
    codes, largest = parts["weight"], parts["SCB"]
    fits = len(codes.shape) == 2 and largest.shape == codes.shape[:1]
    if not fits or codes.dtype != torch.int8 or largest.dtype not in FLOATS:
        raise InputError(f"needs int8 codes [N, K] and a float SCB [N], got {codes} and {largest}")
    weight = ModelWeight(
        key_of(module, "weight"), Spec(codes.shape, dtype), Int8Plain(), parts=parts
    )
    return replace(place(weight), translation=Translation(_int8_tensors, _decode_int8))


def _row_maxima(stored: Tensors) -> torch.Tensor:
    if "weight_format" in stored and stored["weight_format"].any():
        raise InputError("weight_format says that the codes are tiled for a GPU, and not in rows")
    return stored["SCB"].float()[:, None]


def _int8_tensors(stored: Tensors) -> Tensors:
    largest = _row_maxima(stored)
    return {"weight": stored["weight"], "weight_scale": largest / largest.new_full((1,), 127)}


def _decode_int8(stored: Tensors, out: torch.Tensor) -> None:
    largest = _row_maxima(stored)
    for rows, cols in tiles(out):
        round_into(out[rows, cols], (stored["weight"][rows, cols] * largest[rows]).mul_(1 / 127))


def _parse_state(state: Json, codes: Spec) -> tuple[Nf4, Spec]:
    """The format and the weight's spec, checked against the number of stored codes."""
    shape, dtypes = state.get("shape"), [d for d in FLOATS if dtype_name(d) == state.get("dtype")]
    sizes = shape if isinstance(shape, list) and len(shape) == 2 else [-1]
    if not dtypes or not all(type(size) is int and size >= 0 for size in sizes):
        raise InputError(f"{STATE} needs a shape [N, K] and a float dtype, got {state}")
    spec = Spec(tuple(sizes), dtypes[0])
    if not 0 <= codes.numel - spec.numel < 2:
        raise InputError(f"{STATE} says {spec}, but weight holds {codes.numel} codes")
    return Nf4(block_size=state.get("blocksize", 0)), spec
