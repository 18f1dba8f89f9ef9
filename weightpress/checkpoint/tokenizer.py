"""Loads the tokenizer that lies beside a checkpoint."""

from typing import Any

from weightpress.checkpoint.io.source import Source
from weightpress.errors import InputError, foreign_errors


def has_tokenizer(source: Source) -> bool:
    return any("token" in name or "vocab" in name for name in source.side_files)


def tokenizer_of(source: Source) -> Any:
    from transformers import AutoTokenizer

    if not has_tokenizer(source):
        raise InputError(
            source.warnings[0] if source.is_gguf else f"{source.name} has no tokenizer files"
        )
    with foreign_errors(f"cannot load the tokenizer of {source.name}"):
        return AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
