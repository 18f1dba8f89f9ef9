"""What the files of a Hugging Face folder are for, told by their relative names."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from weightpress.errors import InputError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = ".safetensors.index.json"
PICKLED = "pytorch_model.bin"
WEIGHTS_INDEX, PICKLED_INDEX = "model" + INDEX, PICKLED + ".index.json"
STANDARD = (WEIGHTS, WEIGHTS_INDEX, PICKLED, PICKLED_INDEX)  # in order of preference
# Files in which quantizers repeat their settings. Older releases wrote them nowhere else.
QUANTIZER_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
PARTIAL, JOB = ".weightpress-partial", "job.json"  # the folder and file that mark unfinished output

_ANY_WEIGHTS = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|gguf|h5|msgpack|ot|onnx|onnx_data|tflite|mlmodel|npz)"
    r"(\.index(\.\w+)?\.json)?$"
)
_SHARD = re.compile(r"-\d+-of-\d+\.(safetensors|bin)$")


def pick_weights(source: str, files: Sequence[str]) -> str:
    """The file, or the index of shards, that holds the model."""
    for standard in STANDARD:
        if standard in files:
            return standard
    top = [file for file in files if "/" not in file and not file.startswith(".")]
    for pattern in (f"*{INDEX}", "*.safetensors", "*pytorch_model*.bin"):
        found = [file for file in top if fnmatchcase(file, pattern)]
        if found and _SHARD.search(found[0]):
            index = PICKLED_INDEX if found[0].endswith(".bin") else WEIGHTS_INDEX
            raise InputError(f"{source} holds shards such as {found[0]} but no {index}")
        if len(found) > 1:
            raise InputError(f"{source} holds {', '.join(found)}; name the one file to use")
        if found:
            return found[0]
    others = [file for file in top if _ANY_WEIGHTS.search(file)]
    hint = f"; if {others[0]} is from torch.save, name that file" if others else ""
    raise InputError(f"{source} holds no safetensors weights and no {PICKLED}{hint}")


def side_files(files: Sequence[str]) -> list[str]:
    """The files to copy along with a model: all but its config, hidden files and any weights.

    A subfolder with weights is another export or another model, so none of its files is copied.
    """
    exports = {file.split("/")[0] for file in files if _ANY_WEIGHTS.search(file)}
    return [
        file
        for file in files
        if file != CONFIG
        and file.split("/")[0] not in exports
        and not any(part.startswith(".") or part == "__pycache__" for part in file.split("/"))
    ]
