"""Names the stock loaders that would refuse or misread a planned checkpoint.

The facts about transformers were seen with 5.27; those about vLLM were read in the source of 0.35.
"""

from collections.abc import Iterator, Sequence

import torch

from weightpress.checkpoint.dialects.compressed_tensors import formats as ct_formats
from weightpress.checkpoint.io.source import Json
from weightpress.checkpoint.weights import StoredWeight
from weightpress.formats.base import Format
from weightpress.planning import roles


def loader_warnings(weights: Sequence[StoredWeight], config: Json, stock: bool) -> list[str]:
    packed = [weight for weight in weights if weight.format]
    formats = list(dict.fromkeys(weight.format for weight in packed if weight.format))
    if not stock:
        what = " with ".join(dict.fromkeys(format.name for format in formats))
        if any(weight.stacked for weight in packed):
            what = "packed experts that are fused in 3-D"
        elif any(weight.transposed for weight in packed):
            what = "GPT-2's Conv1D layers"
        return [
            f"Stock transformers and vLLM have no correct reader for {what}, so the output is "
            "marked for weightpress and they will refuse it. `wp.load_model` runs it, and "
            "`weightpress decompress` restores an ordinary checkpoint."
        ]
    texts = [f"transformers {text}" for text in _transformers_on_the_whole(weights)]
    for format in formats:
        alike = [weight for weight in packed if weight.format == format]
        if format.name in ct_formats.NAMES:
            texts += [f"transformers {text}" for text in _transformers(format, alike, config)]
            texts += [f"vLLM {text}" for text in _vllm(format, alike, bool(alike[0].activations))]
        else:
            texts += [f"vLLM {text}" for text in _vllm_otherwise(format)]
    if len(formats) > 1:
        texts.append("transformers must load a mix of formats without dequantize=True.")
    return list(dict.fromkeys(texts))


def _transformers_on_the_whole(weights: Sequence[StoredWeight]) -> Iterator[str]:
    experts = {w.format for w in weights if roles.is_expert(w.name) and len(w.spec.shape) == 2}
    nf4 = any(weight.format and weight.format.name == "nf4" for weight in weights)
    if len(experts - {None}) > 1:
        yield "misreads experts that differ in their formats."
    if None in experts or (experts and nf4):
        yield f"cannot load {'experts in nf4' if nf4 else 'dense experts beside packed layers'}."
    if nf4 and any(weight.format and weight.name.endswith(".wo.weight") for weight in weights):
        yield r"needs T5's wo layers dense beside nf4; add --ignore '\.wo$'."


def _transformers(format: Format, packed: Sequence[StoredWeight], config: Json) -> Iterator[str]:
    block = format.options.get("strategy") == "block"
    experts = any(roles.is_expert(weight.name) for weight in packed)
    if experts and (
        not ct_formats.describe(format)["symmetric"] or block or format.name == "int8-plain"
    ):
        yield f"cannot load experts in {format}; it takes symmetric int4 and int8, and fp8 by row."
    if experts and format.name in ("mxfp8", "nvfp4"):
        how = (
            "cannot load"
            if format.name == "mxfp8"
            else "drops the global scales of, and so misreads,"
        )
        yield f"{how} experts in {format.name}."
    if "scale_dtype" in ct_formats.describe(format) and packed[0].spec.dtype != torch.bfloat16:
        yield f"decodes {format.name} to bfloat16, so it must load this model in that dtype."
    if str(config.get("model_type")).endswith("t5") and ct_formats.codes_name(format) != "weight":
        yield f"cannot load T5 in {format.name}, because it reads the layers' dense weights."
    elif "architectures" in config and not roles.is_causal_lm(config):
        yield (
            f"may rename or misread layers of {config['architectures']}, which is not a causal "
            "language model. Check that it reports no missing weights."
        )


def _vllm_otherwise(format: Format) -> Iterator[str]:
    if format.name == "nf4":
        yield "has no method of its own for bitsandbytes checkpoints."
    options = format.options
    if format.name == "gptq" and not (options["symmetric"] and options["bits"] in (4, 8)):
        yield "takes GPTQ only if it is symmetric, in 4 or 8 bits."


def _vllm(format: Format, packed: Sequence[StoredWeight], activations: bool) -> Iterator[str]:
    if format.name == "int8-plain" and not activations:
        yield "refuses weight-only int8-plain; add --activations int8, or use the format int8."
    if format.name == "mxfp4":
        yield "asks for 4-bit activations with mxfp4, although the config declares none."
    if not ct_formats.describe(format)["symmetric"] and format.name in ("int8", "int8-plain"):
        yield "has no fast kernel for asymmetric 8-bit weights, and may refuse them."
    if format.options.get("group_size") not in (None, 32, 64, 128):
        yield "has a fast kernel only for group sizes 32, 64 and 128, and may refuse others."
    experts = any(roles.is_expert(weight.name) for weight in packed)
    if experts and format.name == "fp8" and not activations:
        yield "refuses weight-only fp8 experts; add --activations fp8."
    strategy = format.options.get("strategy")
    if strategy == "tensor" and activations and format.name == "fp8":
        yield "requantizes fused layers to their largest scale when the strategy is tensor."
    if strategy == "block":
        inner = (".q_proj.weight", ".k_proj.weight", ".gate_proj.weight", ".w1.weight")
        for weight in packed:
            if weight.name.endswith(inner) and weight.spec.shape[0] % 128:
                yield f"cannot fuse {weight.name} in blocks: its N does not divide by 128."
                break
