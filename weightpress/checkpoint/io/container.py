"""The usual container of a checkpoint: a folder of safetensors shards.

Each shard's header is written first, and then its tensors in any order, from any thread or rank.
Until the caller publishes it, a shard is a "draft": a file in a staging folder, under a name that
no loader would open.
"""

import json
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from weightpress.checkpoint.io import safetensors_file
from weightpress.checkpoint.io.filenames import (
    CONFIG,
    DIFFUSERS_WEIGHTS,
    QUANTIZER_CONFIGS,
    WEIGHTS,
)
from weightpress.checkpoint.io.safetensors_file import TensorLocation
from weightpress.checkpoint.io.source import Json
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.errors import InputError
from weightpress.planning.components import is_diffusers_config
from weightpress.specs import Spec

DEFAULT_SHARD_SIZE = "5GB"
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([KMGT])(I?))?B?")
# The files that hold a model, which a new model in the same folder must not leave behind.
MODEL_FILES = re.compile(
    r"config\.json|(diffusion_pytorch_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)


class Shard(NamedTuple):
    name: str
    weights: list[StoredWeight]
    create: Callable[[Path], dict[str, TensorLocation]] | None = None  # of a GGUF file

    @property
    def specs(self) -> dict[str, Spec]:
        return {key: spec for weight in self.weights for key, spec in weight.stored.items()}

    def allocate(self, draft: Path) -> dict[str, TensorLocation]:
        """Write the header to `draft`, and say where each tensor belongs."""
        return self.create(draft) if self.create else safetensors_file.create(draft, self.specs)


def parse_size(size: int | str, role: str = "the shard size") -> int:
    """The bytes in a size such as 5GB or 500MiB."""
    if match := _SIZE.fullmatch(str(size).strip().upper()):
        unit = (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")
        if nbytes := int(Fraction(match[1]) * unit):
            return nbytes
    raise InputError(f"{role} must be like 5GB, 500MiB or a number of bytes, got {size!r}")


def _weights_name(config: Json) -> str:
    """The file in which the model's own library looks for its weights."""
    return DIFFUSERS_WEIGHTS if is_diffusers_config(config) else WEIGHTS


def split_into_shards(weights: Sequence[StoredWeight], config: Json, limit: int) -> list[Shard]:
    """Fill shards in order, up to `limit` bytes. A larger weight gets a shard to itself."""
    runs: list[list[StoredWeight]] = [[]]
    filled = 0
    for weight in weights:
        if filled and filled + weight.nbytes > limit:
            runs.append([])
            filled = 0
        runs[-1].append(weight)
        filled += weight.nbytes
    name = _weights_name(config)
    if len(runs) == 1:
        return [Shard(name, runs[0])]
    return [
        Shard(f"{Path(name).stem}-{number:05}-of-{len(runs):05}.safetensors", run)
        for number, run in enumerate(runs, 1)
    ]


def descriptions(shards: Sequence[Shard], config: Json) -> dict[str, str]:
    """The text of the index and of config.json, as far as the model has them."""
    weight_map = {key: shard.name for shard in shards for key in shard.specs}
    total = sum(weight.nbytes for shard in shards for weight in shard.weights)
    index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(weight_map.items()))}
    contents = {f"{_weights_name(config)}.index.json": len(shards) > 1 and index, CONFIG: config}
    return {name: as_text(content) for name, content in contents.items() if content}


def as_text(content: Json) -> str:
    return json.dumps(content, indent=2) + "\n"


def stage(
    folder: Path,
    side_files: Mapping[str, Path],
    weights: Sequence[tuple[Path, str]],
    texts: Mapping[str, str],
) -> list[tuple[Path, str]]:
    """Add the side files and the texts to `folder`. List each file with its final name.

    The list ends with the texts, since loaders take an index or a config as the sign of a model.
    """
    files = [
        (shutil.copyfile(path, folder / f"{number}.copy"), name)
        for number, (name, path) in enumerate(side_files.items())
        if name not in texts and name not in QUANTIZER_CONFIGS  # those describe the source
    ]
    files += weights
    for number, (name, text) in enumerate(texts.items()):
        (path := folder / f"{number}.text").write_bytes(text.encode())
        files.append((path, name))
    return files
