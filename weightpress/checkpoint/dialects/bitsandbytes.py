"""bitsandbytes checkpoints in nf4."""

from collections.abc import Iterator, Sequence

from weightpress.checkpoint.dialects import dialect
from weightpress.checkpoint.dialects.module_patterns import dense_modules, ignore_list
from weightpress.checkpoint.dialects.settings import model_dtype, require_setting
from weightpress.checkpoint.io.source import Json, Source
from weightpress.checkpoint.stored_weight import StoredWeight, place
from weightpress.errors import InputError, error_context
from weightpress.formats.nf4 import NESTED, STATE, Nf4, read_state
from weightpress.planning.names import key_of
from weightpress.planning.plan import ModelWeight
from weightpress.planning.roles import is_expert
from weightpress.specs import FLOATS, Spec, dtype_name


class Bitsandbytes(dialect.WritableDialect):
    method = "bitsandbytes"

    def read(self, source: Source, config: Json) -> list[StoredWeight]:
        """A weight's shape is stored in a tensor, so from headers alone it is [1, N * K]."""
        require_setting(config, "load_in_8bit", False)
        require_setting(config, "bnb_4bit_quant_type", "nf4")
        weights, dtype = [], model_dtype(source.config, config)
        for key in (key for key in source.specs if f".{key}".endswith(f".{STATE}")):
            module = key.removesuffix(STATE).removesuffix(".")
            with error_context(f"module {module}"):
                names = [*Nf4().specs(Spec((0, 0), dtype))]
                names += [name for name in NESTED if key_of(module, name) in source.specs]
                parts = dialect.find_parts(source.specs, module, names)
                format, spec = Nf4(), Spec((1, 2 * parts["weight"].nbytes), dtype)
                if key in source.paths:
                    format, spec = _parse_state(read_state(source.read(key)), spec)
            weights.append(place(ModelWeight(key_of(module, "weight"), spec, format, parts=parts)))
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

    def loader_warnings(self, weights: Sequence[ModelWeight], model: Json) -> Iterator[str]:
        yield from super().loader_warnings(weights, model)
        if any(weight.format and is_expert(weight.name) for weight in weights):
            yield "transformers cannot load experts in nf4."
        if any(weight.format and weight.name.endswith(".wo.weight") for weight in weights):
            yield r"transformers needs T5's wo layers dense beside nf4; add --ignore '\.wo$'."
        yield "vLLM has no method of its own for bitsandbytes checkpoints."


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
