"""Reads and tokenizes a user's text file."""

import codecs
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from weightpress.errors import InputError, foreign_errors

# In characters. A tokenizer needs some 250 bytes for each one that it is given at once.
_PIECE, _OVERLAP = 1 << 17, 1 << 12


def read_tokens(path: Path, tokenizers: Sequence[Any], max_tokens: int | None) -> list[list[int]]:
    """Each tokenizer's first `max_tokens` ids of a text file, of which little more is read.

    A cut changes the tokens near it. So the text is doubled until that changes no wanted token.
    """

    def tokenize(text: str) -> list[list[int]]:
        with foreign_errors(f"the tokenizer fails on {path}"):
            return [tokenize_in_pieces(tokenizer, text) for tokenizer in tokenizers]

    if max_tokens is None:
        return tokenize(read_text(path))
    earlier: list[list[int]] | None = None  # the wanted ids, once a text has had more than those
    for text in _prefixes(path, min(4096 + 4 * max_tokens, 1 << 24)):
        ids = tokenize(text)
        wanted = [tokens[:max_tokens] for tokens in ids]
        if wanted == earlier:
            break
        earlier = wanted if all(len(tokens) > max_tokens for tokens in ids) else None
    return wanted


def tokenize_in_pieces(tokenizer: Any, text: str) -> list[int]:
    """The ids of the whole text, in bounded memory.

    Each piece is tokenized after some of the text before it, whose last tokens it may change. That
    overlap grows until the tokens in its middle depend on neither of its ends.
    """

    def ids_of(start: int, stop: int) -> list[int]:
        return list(tokenizer(text[start:stop], verbose=False)["input_ids"])

    ids, done, overlap = ids_of(0, _PIECE), _PIECE, _OVERLAP
    while done < len(text):
        start, stop = max(done - overlap, 0), done + max(_PIECE, overlap)
        before, after = ids_of(start, done), ids_of(start, stop)
        third = len(before) // 3
        agrees = third > 4 and ids[-2 * third :] == before[-2 * third :]
        if start == 0:
            ids, done = after, stop
        elif agrees and before[:-third] == after[: len(before) - third]:
            ids[-third:] = after[len(before) - third :]
            done, overlap = stop, _OVERLAP
        else:
            overlap *= 2
    return ids


def read_text(path: Path) -> str:
    """A file in UTF-8, or in UTF-16 or 32 with a byte-order mark, with any line ends."""
    return _decode(path, path.expanduser().read_bytes(), whole=True)


def _prefixes(path: Path, size: int) -> Iterator[str]:
    """The text of the first `size` bytes, then of twice as many, and so on to the whole file."""
    with path.expanduser().open("rb") as file:  # once, since it may be a pipe
        data = file.read(size)
        while len(data) == size:
            yield _decode(path, data, whole=False)
            data, size = data + file.read(size), 2 * size
    yield _decode(path, data, whole=True)


def _decode(path: Path, data: bytes, whole: bool) -> str:
    decoder = codecs.getincrementaldecoder(json.detect_encoding(data))()
    try:
        text = io.IncrementalNewlineDecoder(decoder, translate=True).decode(data, whole)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{path}, line {line}, is not Unicode text; save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL characters; if it is text, save it as UTF-8")
    return text
