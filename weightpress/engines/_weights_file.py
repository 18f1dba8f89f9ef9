"""Makes `from_pretrained` read the file of weights that weightpress opened, not one beside it."""

from typing import Any

from weightpress.checkpoint.io import torch_file
from weightpress.checkpoint.io.filenames import INDEX, STANDARD
from weightpress.checkpoint.io.selection import WEIGHTS_KEY
from weightpress.checkpoint.io.source import Source
from weightpress.errors import InputError


def pin_weights(config: Any, source: Source) -> dict[str, str]:
    """Name the source's weights in transformers' `config`. Returns their `Address` as JSON."""
    if source.is_gguf:
        return {"src": str(source.entry)}
    assert source.folder is not None
    assert source.entry is not None
    entry = source.entry.relative_to(source.folder).as_posix()
    usual = next((name for name in STANDARD if (source.folder / name).is_file()), None)
    if entry != usual and entry.endswith((".safetensors", INDEX)):
        setattr(config, WEIGHTS_KEY, entry)
    elif entry not in STANDARD:
        raise InputError(
            f"transformers takes no weights named {entry}; give the file its usual name, or run "
            "`weightpress decompress` to copy it to safetensors"
        )
    return {"src": str(source.folder), "entry": entry}


def is_pickled(source: Source) -> bool:
    return any(path.suffix in torch_file.SUFFIXES for path in source.paths.values())
