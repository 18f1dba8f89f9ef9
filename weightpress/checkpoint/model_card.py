"""The output's README: what it is, what it lost and how to load it, above the source's own card."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from rich.filesize import decimal

from weightpress.checkpoint.dialects.native import Native
from weightpress.checkpoint.io.filenames import CARD
from weightpress.checkpoint.io.folder import repository_of
from weightpress.checkpoint.io.source import Json, Source
from weightpress.checkpoint.report import Report, TensorReport
from weightpress.errors import InputError
from weightpress.planning.components import is_diffusers_config

_START, _END = "<!-- weightpress -->\n", "<!-- /weightpress -->\n"
_LOADING = "## Loading\n"
_ORIGINAL = "The rest of this card is that of the original.\n\n---\n\n"
_MOST_METADATA = 1 << 21  # characters; a few cards list every benchmark result
# Tags that promise files in other formats, none of which is copied to an output.
_FILE_TAGS = {"onnx", "transformers.js", "openvino", "coreml", "tflite", "gguf", "ggml", "mlx"}
_FILE_TAGS |= {"tf", "tensorflow", "keras", "jax", "flax", "rust", "pytorch"}
# Metadata that is true of the source alone: its origin, its scores and its exports.
_SOURCE_ONLY = ("base_model", "model-index", "new_version", "transformers.js_config")


class ModelCard:
    """Made before the work, from the source; `compressed` gives the text after it."""

    def __init__(self, source: Source, base_model: str | None) -> None:
        if base_model is not None and not re.fullmatch(r"([\w.-]+/)?\w[\w.-]*", str(base_model)):
            raise InputError(f"base_model must be a Hub id such as OWNER/NAME, got {base_model!r}")
        place = source.folder or source.entry
        self._base = base_model or (repository_of(place) if place else None)
        # Of a local model only the last name is given, since its path is nobody else's business.
        local = place.resolve().name if place else "a model"
        self._name = re.sub(r"[^\w./ +-]", "_", self._base or local)
        self._header, self._body = _split_header(_read(source.side_files.get(CARD)))

    def _metadata(self) -> str:
        """The header is edited as YAML's nodes, since parsed values would turn `no` into false."""
        entries = {str(key.value): value for key, value in self._header}
        listed = entries.get("tags", _node([]))
        tags = listed.value if isinstance(listed, yaml.SequenceNode) else [listed]
        kept = [
            tag for tag in tags if str(tag.value).lower() not in (*_FILE_TAGS, "weightpress", "")
        ]
        entries = {key: value for key, value in entries.items() if key not in _SOURCE_ONLY}
        entries |= {"base_model": _node(self._base)} if self._base else {}
        entries["base_model_relation"] = _node("quantized")
        entries["tags"] = yaml.SequenceNode(_node([]).tag, [*kept, _node("weightpress")])
        if str(entries.get("library_name", _node("")).value).lower() in _FILE_TAGS:
            del entries["library_name"]
        whole = yaml.MappingNode(_node({}).tag, [(_node(k), v) for k, v in entries.items()])
        return str(yaml.serialize(whole, allow_unicode=True))

    def compressed(self, report: Report, config: Json, prune: float | str | None) -> str:
        """The card of the output with this report and this config.json."""
        before, _, rest = self._body.partition(_START)
        own = (before + rest.partition(_END)[2]).strip("\n").removeprefix(_ORIGINAL)
        parts = [
            f"---\n{self._metadata()}---\n",
            f"{_START}# `{self._name}`, compressed\n",
            f"weightpress compressed this model from `{self._name}`.\n",
            _facts(report, prune),
            _loading(config) + _END,
        ]
        if own:
            parts += [f"{_ORIGINAL}{own}\n"]
        return "\n".join(parts)


def rewritten_card(source: Source, change: str) -> Callable[[object], str] | None:
    """Gives the card for the same weights in other files. None if `compress` did not write it."""
    before, loading, rest = _read(source.side_files.get(CARD)).partition(_LOADING)
    if _START not in before or _END not in rest:
        return None
    said = f"The model was then {change}, which changed no value. The format and the size "
    said += "above are those of the compressed files.\n"
    return lambda _: f"{before}{loading}\n{said}{_END}{rest.partition(_END)[2]}"


def card_without_facts(folder: Path) -> Callable[[object], str] | None:
    """Gives the folder's card without our part, which would be false of a model saved over it."""
    before, _, rest = _read(folder / CARD).partition(_START)
    return (lambda _: before + rest.partition(_END)[2]) if _END in rest else None


def _read(path: Path | None) -> str:
    """A stray byte must not cost the card its licence, nor stop the job."""
    data = path.read_bytes() if path and path.is_file() and os.access(path, os.R_OK) else b""
    return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data), errors="replace"))


def _node(value: object) -> Any:
    return yaml.compose(yaml.safe_dump(value), yaml.SafeLoader)


def _split_header(card: str) -> tuple[list[Any], str]:
    """The entries of the YAML header, and the text. A header that is no mapping stays text."""
    match = re.match(r"\s*---[ \t]*\n(.*?\n)??---[ \t]*(?:\n|\Z)", card[:_MOST_METADATA], re.DOTALL)
    with suppress(yaml.YAMLError, RecursionError):
        header = yaml.compose(match[1] or "", yaml.SafeLoader) if match else None
        if match and isinstance(header, yaml.MappingNode | None):
            return header.value if header else [], card[match.end() :]
    return [], card


def _facts(report: Report, prune: float | str | None) -> str:
    packed = [tensor for tensor in report.tensors if tensor.format]
    formats = Counter(map(_format_of, packed)).most_common()
    calibrated = any(tensor.output_error is not None for tensor in packed)
    errors = sorted(tensor.error for tensor in packed if tensor.error is not None) or [0]
    method = "calibrated" if calibrated else "rounded to nearest" if errors[-1] else "exact"
    rows: dict[str, Any] = {
        "Format": "; ".join(f"{format} in {count} tensors" for format, count in formats),
        "Method": f"pruned ({prune}), {method}" if prune else method,
        "Size": f"{decimal(report.nbytes)}, from {decimal(report.dense_nbytes)}",
        # Two digits, since the last ones depend on the device.
        "Relative error of the weights": f"{_percent(errors[len(errors) // 2])} in the median "
        f"layer, {_percent(errors[-1])} in the worst",
    }
    if earlier := sum(tensor.error is None for tensor in packed):
        rows["Not in that error"] = f"{earlier} tensors that the source had compressed already"
    if report.kl is not None:
        rows["KL divergence from the original"] = f"{report.kl:.2g}, on samples kept out of the fit"
    elif errors[-1]:
        rows["Loss on real inputs"] = "not measured"
    return "| | |\n| --- | --- |\n" + "".join(f"| {k} | {v} |\n" for k, v in rows.items())


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"


def _format_of(tensor: TensorReport) -> str:
    options = ", ".join(f"{k}={v}" for k, v in tensor.options.items() if v is not None)
    return f"`{tensor.format}` ({options})" if options else f"`{tensor.format}`"


def _loading(config: Json) -> str:
    method = config.get("quantization_config", {}).get("quant_method", Native.method)
    library = "diffusers" if is_diffusers_config(config) else "transformers"
    if method == Native.method:
        others = f"Only weightpress reads these files. Stock {library} refuses them."
    else:
        others = f"The files are in the `{method}` layout, which other engines read too."
    return (
        f"{_LOADING}\n```python\nimport weightpress as wp\n\n"
        'model = wp.load_model("OWNER/NAME")  # this repository, or its folder\n```\n\n'
        f"The weights stay compressed in memory. After `wp.keep_packed()`, any `from_pretrained` "
        f"loads them so. {others}\n"
    )
