"""Names the stock loaders that would refuse or misread a compressed-tensors checkpoint.

The facts about transformers were seen with 5.27; those about vLLM were read in the source of 0.35.
"""

from collections.abc import Iterator, Sequence

import torch

from weightpress.checkpoint.dialects.compressed_tensors.formats import describe
from weightpress.checkpoint.dialects.compressed_tensors.stock_transformers import StockTransformers
from weightpress.checkpoint.dialects.module_patterns import is_causal_lm
from weightpress.checkpoint.dialects.settings import model_dtype
from weightpress.checkpoint.io.source import Json
from weightpress.formats.base import Format
from weightpress.planning.plan import ModelWeight
from weightpress.planning.roles import is_expert
from weightpress.specs import FLOATS, dtype_name


def loader_warnings(weights: Sequence[ModelWeight], model: Json) -> Iterator[str]:
    formats = list(dict.fromkeys(weight.format for weight in weights if weight.format))
    for format in formats:
        alike = [weight for weight in weights if weight.format == format]
        yield from (f"transformers {text}" for text in _transformers(format, alike, model))
        yield from (f"vLLM {text}" for text in _vllm(format, alike))
    stock = StockTransformers(weights, model)
    if cause := stock.cannot_load():
        yield f"transformers cannot load {cause}. `wp.load_model` runs the model."
    if not stock.can_decode_on_load() and stock.needs_dense_weights():
        yield (
            f"transformers cannot load {model.get('model_type')} like this, or cannot generate "
            "with it, because the model uses weights before they are decoded. `wp.load_model` "
            "runs it, and transformers takes one format without --activations."
        )
    if not stock.knows_model and "architectures" in model and not is_causal_lm(model):
        yield (
            f"transformers may rename or misread layers of {model['architectures']}, which could "
            "not be built here. Check that it reports no missing weights."
        )
    if len(formats) > 1:
        yield "transformers must load a mix of formats without dequantize=True."


def rounded_scales(packed: Sequence[ModelWeight], model: Json) -> list[str]:
    """Warnings for scales whose dtype is not the model's, which `convert` leaves as they are."""
    loaded, scales = model_dtype(model, {}), {w.parts["weight_scale"].dtype for w in packed}
    return [
        f"The scales are {dtype_name(dtype)}, which stock loaders round to the model's dtype."
        f" To keep every weight, load it in {dtype_name(dtype)}, not {dtype_name(loaded)}."
        for dtype in FLOATS
        if dtype in scales and dtype != loaded
    ]


def _transformers(format: Format, packed: Sequence[ModelWeight], config: Json) -> Iterator[str]:
    block = format.options.get("strategy") == "block"
    experts = any(is_expert(weight.name) for weight in packed)
    if experts and (not describe(format)["symmetric"] or block or format.name == "mxfp8"):
        yield (
            f"cannot load experts in {format}; it takes symmetric int4 and int8, and fp8 by row. "
            "`wp.load_model` runs them."
        )
    if "scale_dtype" in describe(format) and packed[0].spec.dtype != torch.bfloat16:
        yield f"decodes {format.name} to bfloat16, so it must load this model in that dtype."


def _vllm(format: Format, packed: Sequence[ModelWeight]) -> Iterator[str]:
    activations, strategy = packed[0].activations, format.options.get("strategy")
    if format.name == "int8-plain" and not activations:
        yield "refuses weight-only int8-plain; add --activations int8, or use the format int8."
    if format.name == "mxfp4":
        yield "asks for 4-bit activations with mxfp4, although the config declares none."
    if not describe(format)["symmetric"] and format.name in ("int8", "int8-plain"):
        yield "has no fast kernel for asymmetric 8-bit weights, and may refuse them."
    if format.options.get("group_size") not in (None, 32, 64, 128):
        yield "has a fast kernel only for group sizes 32, 64 and 128, and may refuse others."
    experts = any(is_expert(weight.name) for weight in packed)
    if experts and format.name == "fp8" and not activations:
        yield "refuses weight-only fp8 experts; add --activations fp8."
    if strategy == "tensor" and activations and format.name == "fp8":
        yield "requantizes fused layers to their largest scale when the strategy is tensor."
    if strategy == "block":
        inner = (".q_proj.weight", ".k_proj.weight", ".gate_proj.weight", ".w1.weight")
        for weight in packed:
            if weight.name.endswith(inner) and weight.spec.shape[0] % 128:
                yield f"cannot fuse {weight.name} in blocks: its N does not divide by 128."
                break
