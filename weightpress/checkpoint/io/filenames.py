"""What the files of a Hugging Face folder are for, told by their relative names."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

from weightpress.errors import InputError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = ".safetensors.index.json"
PICKLED = "pytorch_model.bin"
WEIGHTS_INDEX, PICKLED_INDEX = "model" + INDEX, PICKLED + ".index.json"
STANDARD = (WEIGHTS, WEIGHTS_INDEX, PICKLED, PICKLED_INDEX)  # in order of preference
MODEL_INDEX = "model_index.json"  # lists the components of a diffusers pipeline
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"
MODULES = "modules.json"  # sentence-transformers' list of layers, each with its subfolder
CARD = "README.md"
# Files in which quantizers repeat their settings. Older releases wrote them nowhere else.
QUANTIZER_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
PARTIAL, JOB = ".weightpress-partial", "job.json"  # the folder and file that mark unfinished output
FINISHED = ".weightpress-finished"  # marks a whole output while its PARTIAL is being removed
MISTRAL_CONFIG = "params.json"  # describes consolidated.safetensors
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", re.compile(r"adapter_model\.\w+")

ANY_WEIGHTS = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|gguf|h5|msgpack|ot|onnx|onnx_data|tflite|mlmodel|npz)"
    r"(\.index(\.\w+)?\.json)?$"
)
# The weights that the config.json beside them describes, in any variant, such as `fp16`.
CONFIGURED = re.compile(
    r"((diffusion_)?pytorch_)?model(\.\w+)?\.(safetensors|bin)(\.index(\.\w+)?\.json)?"
)
SHARD = re.compile(r"-\d+(?=-of-(\d+)(\.\w+)?\.(safetensors|bin)$)")  # matches the shard's number
_VARIANT = re.compile(r"\.\w+(?=\.(safetensors|bin)$)")


def is_index(file: str) -> bool:
    return bool(re.search(r"\.index(\.\w+)?\.json$", file))


def without_variant(file: str) -> str:
    """The usual name of a file such as model.fp16.safetensors, or of its index."""
    plain = re.sub(r"(?<=\.index)\.\w+(?=\.json$)", "", _VARIANT.sub("", file))
    return plain if CONFIGURED.fullmatch(file) else file


def variant_of(file: str) -> str | None:
    """Such as fp16, for model.fp16.safetensors."""
    return next(iter({*file.split(".")} - {*without_variant(file).split(".")}), None)


def is_hidden(file: str) -> bool:
    return any(part.startswith(".") or part == "__pycache__" for part in file.split("/"))


def pick_weights(source: str, files: Collection[str]) -> str:
    """The file, or the index of shards, that holds the model."""
    for standard in (*STANDARD, DIFFUSERS_WEIGHTS + ".index.json", DIFFUSERS_WEIGHTS):
        if standard in files:
            return standard
    top = [file for file in files if "/" not in file and not is_hidden(file)]
    top = [file for file in top if not ADAPTER_WEIGHTS.fullmatch(file)]
    for pattern in (f"*{INDEX}", "*.safetensors", "*pytorch_model*.bin"):
        found = [file for file in top if fnmatchcase(file, pattern)]
        if found and all(map(SHARD.search, found)):
            if len(variants := [*filter(CONFIGURED.fullmatch, filter(is_index, top))]) == 1:
                return variants[0]
            index = PICKLED_INDEX if found[0].endswith(".bin") else WEIGHTS_INDEX
            raise InputError(f"{source} holds shards such as {found[0]} but no {index}")
        if len(found) > 1:  # a variant gives way to its plain file, as in from_pretrained
            plain = {_VARIANT.sub("", file) for file in found}
            if len(plain) > 1 or not plain <= {*found} or not all(map(CONFIGURED.fullmatch, found)):
                raise InputError(f"{source} holds {', '.join(found)}; name the one file to use")
            return plain.pop()
        if found:
            return found[0]
    if ADAPTER_CONFIG in files or any(map(ADAPTER_WEIGHTS.fullmatch, files)):
        raise not_a_model(source)
    hint = ""
    if files_of_gguf := [file for file in top if file.lower().endswith(".gguf")]:
        hint = f"; name a GGUF file, such as {files_of_gguf[0]}"
    elif others := [file for file in top if ANY_WEIGHTS.search(file)]:
        hint = f"; if {others[0]} is from torch.save, name that file"
    elif folders := sorted({f.rpartition("/")[0] for f in files if ANY_WEIGHTS.search(f)} - {""}):
        hint = f"; name a subfolder that does: {', '.join(folders[:10])}"
    raise InputError(f"{source} holds no safetensors weights and no {PICKLED}{hint}")


def not_a_model(adapter: str) -> InputError:
    return InputError(
        f"{adapter} is a PEFT adapter without its model; name the base model and load the adapter "
        "over the result, or merge the two first"
    )
