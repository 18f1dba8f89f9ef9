"""Reads calibration data as documents: texts, chats, or token ids."""

import importlib.util
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from weightpress.calibration.text import read_text, tokenize_in_pieces
from weightpress.errors import BackendError, InputError, error_context, foreign_errors

Document = str | list[Any]  # a text, a chat's messages, or token ids

_MOST_BYTES = 10**9
_KEYS = ("messages", "conversations", "conversation", "text", "content", "input_ids")
_TURNS = {"prompt": "completion", "instruction": "output"}  # the user's key, and the answer's
_FIRST_ROW = re.compile(r'\s*\{ *"\w+" *:[^\n]*\} *(\n|$)')  # of JSON Lines, under any name
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def read_documents(data: Any, most_rows: int) -> list[Document]:
    """`data` is a file, a data set on the Hub, of which `most_rows` are read, or a list of rows."""
    if not isinstance(data, str | os.PathLike):
        return _documents((f"calibration data, item {i}", row) for i, row in enumerate(data))
    path = Path(data).expanduser()
    if os.path.exists(path) and not path.is_dir():
        return _read_file(path)
    name = os.fspath(data)
    if not isinstance(data, str) or name.partition(":")[0].count("/") != 1 or path.parent.exists():
        raise InputError(f"calibration data {name[:80]!r} is no file; to give text, pass a list")
    return _documents((f"{name}, row {i}", row) for i, row in enumerate(_hub_rows(name, most_rows)))


def _read_file(path: Path) -> list[Document]:
    with foreign_errors(f"cannot read {path}"):
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"{path} is over {_MOST_BYTES // 10**9} GB; give a part of it")
        text = read_text(path)
    kind = path.suffix.lower()
    if kind not in (".jsonl", ".ndjson", ".json") and not _FIRST_ROW.match(text):
        return [text]
    if kind == ".json" and text.lstrip().startswith("["):
        rows = enumerate(_parse(str(path), text))
        return _documents((f"{path}, item {i}", row) for i, row in rows)
    lines = ((f"{path}, line {i}", line) for i, line in enumerate(text.split("\n"), 1))
    return _documents((at, _parse(at, line)) for at, line in lines if line.strip())


def _parse(place: str, text: str) -> Any:
    with foreign_errors(f"{place} is not JSON"):
        return json.loads(text)


def _hub_rows(name: str, most: int) -> Iterator[Any]:
    """The start of the first split of `OWNER/NAME[:CONFIG]` that is for training, or else any."""
    if importlib.util.find_spec("datasets") is None:
        raise BackendError(
            f"{name} is no file, and a Hub data set needs: pip install 'weightpress[datasets]'"
        )
    import datasets

    repository, _, config = name.partition(":")
    with foreign_errors(f"{name} is no file, and cannot be read as a data set"):
        splits = datasets.load_dataset(repository, config or None, streaming=True)
        split = min(splits, key=lambda split: not split.startswith("train"))
        yield from islice(splits[split], most)


def _documents(rows: Iterable[tuple[str, Any]]) -> list[Document]:
    found = []
    for place, row in rows:
        with error_context(place):
            found.append(_document(row))
    return [
        document
        for document in found
        if (document.strip() if isinstance(document, str) else document)
    ]


def _plain(value: Any) -> Any:
    """A tensor or an array as a list."""
    return value.tolist() if hasattr(value, "tolist") else value


def _field(row: Mapping[str, Any]) -> Any:
    """What a row of a data set holds, as a text or a list."""
    if key := next((key for key in _KEYS if row.get(key) is not None), None):
        mask = row.get("attention_mask") if key == "input_ids" else None
        value, mask = _plain(row[key]), _plain(mask)
        if isinstance(value, list) and isinstance(mask, list):
            return [i for i, real in zip(value, mask, strict=False) if real]
        return _parse(key, value) if key in _KEYS[:3] and isinstance(value, str) else value
    for question, answer in _TURNS.items():
        turns = [row.get(question), row.get(answer)]
        if all(isinstance(turn, list) for turn in turns):
            return [*row[question], *row[answer]]
        if all(isinstance(turn, str) for turn in turns):
            asked = "\n\n".join(map(str, filter(None, [turns[0], row.get("input")])))
            return [{"role": "user", "content": asked}, {"role": "assistant", "content": turns[1]}]
    if not any(key in row for key in _KEYS):
        raise InputError(f"needs one of the keys {', '.join(_KEYS)}, got {[*row][:8]}")
    return ""


def _document(row: Any) -> Document:
    row = _plain(_field(row) if isinstance(row, Mapping) else row)
    if isinstance(row, str) or (isinstance(row, list) and all(type(i) is int for i in row)):
        return row
    if isinstance(row, list) and all(isinstance(message, Mapping) for message in row):
        return [*map(_message, row)]
    raise InputError(f"needs a text or a list of chat messages, got {type(row).__name__}")


def _message(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if "role" in message:
        return message
    if not (isinstance(role := message.get("from"), str) and "value" in message):
        raise InputError(f"a chat message needs a role and a content, got {[*message][:8]}")
    return {"role": _SHAREGPT_ROLES.get(role, role), "content": message["value"]}


def is_tokenized(document: Document) -> bool:
    return type(document[0]) is int


def token_ids(document: Document, tokenizer: Any) -> list[int]:
    """A chat goes through the model's own template, which brings its own special tokens."""
    if is_tokenized(document):
        return [*map(int, document)]
    if tokenizer is None:
        raise InputError(
            "text needs the model's tokenizer, and it has none; give batches of inputs"
        )
    with foreign_errors("the tokenizer fails on the calibration data"):
        if isinstance(document, str):
            ids = tokenize_in_pieces(tokenizer, document)
            return ids[ids[:2] == [tokenizer.bos_token_id] * 2 :]  # a rendered chat has its own
        if not tokenizer.chat_template:
            raise InputError("the calibration data holds chats, but the model has no chat template")
        text = tokenizer.apply_chat_template(document, tokenize=False)
        return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
