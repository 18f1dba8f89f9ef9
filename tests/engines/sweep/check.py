"""Compresses one model, and compares what each loader makes of it with the decompressed model."""

import contextlib
import json
from typing import NamedTuple
from unittest import mock

import torch
from transformers.quantizers import auto as quantizers

import weightpress as wp
from tests.engines.sweep.small_models import outputs, save_small_model
from weightpress.engines._experts import ModelExperts

# In fp32 the loaders differ only in the order of their sums. One wrong layer gives 0.01 or more.
_LIMIT = 1e-3
_SAYS_SO = ("cannot load", "will refuse")
_NOTHING = "dense"
COLUMNS = ("int4 ours", "int4 stock", "fp8 ours", "fp8 stock", "`pack_model`")


class Result(NamedTuple):
    """Each field is a word for the table, or starts with FAULT."""

    load_model: str
    stock: str


@contextlib.contextmanager
def _without_our_plugin():
    tables = quantizers.AUTO_QUANTIZER_MAPPING, quantizers.AUTO_QUANTIZATION_CONFIG_MAPPING
    with mock.patch.dict(tables[0]), mock.patch.dict(tables[1]):
        for table in tables:
            table.pop("weightpress", None)
        yield


def _raised(error):
    return f"FAULT: {type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _mismatch(model, inputs, expected):
    expected = expected.double()  # the squares of some models' outputs underflow
    gap = float((outputs(model, inputs) - expected).norm() / expected.norm())
    return None if gap <= _LIMIT else f"FAULT: it loads, and is off by {gap:.2g}"


def _check_load_model(out, inputs, expected, report):
    try:
        model = wp.load_model(out, device="cpu")
        fault = _mismatch(model, inputs, expected)
    except Exception as error:
        return _raised(error)
    held = [m for m in model.modules() if isinstance(m, wp.Linear)]
    count = sum(layer.in_features * layer.out_features for layer in held)
    for experts in (m for m in model.modules() if isinstance(m, ModelExperts)):
        count += sum(
            s.experts * s.in_features * s.out_features for s in (experts.first, experts.down)
        )
    stored = sum(row.dense_nbytes // 4 for row in report.tensors if row.format)
    return fault or ("packed" if count >= stored else "partly decoded")


def _check_stock(model_class, out, inputs, expected, report):
    try:
        with _without_our_plugin():
            fault = _mismatch(model_class.from_pretrained(out), inputs, expected)
    except Exception as error:
        said = any(words in text for text in report.warnings for words in _SAYS_SO)
        return "refuses" if said else _raised(error)
    settings = json.loads((out / "config.json").read_text())["quantization_config"]
    return fault or ("runs*" if settings.get("dequantize") else "runs")


def check_compress(model_class, src, inputs, folder, format, **options):
    out, dense = folder / "out", folder / "dense"
    try:
        report = wp.compress(src, out, format, device="cpu", **options)
    except Exception as error:
        return Result(*[_NOTHING if "has no weight that" in str(error) else _raised(error)] * 2)
    if not any(row.format for row in report.tensors):
        return Result(_NOTHING, _NOTHING)
    wp.decompress(out, dense, device="cpu")
    expected = outputs(model_class.from_pretrained(dense), inputs)
    return Result(
        _check_load_model(out, inputs, expected, report),
        _check_stock(model_class, out, inputs, expected, report),
    )


def _widened(model):
    return torch.nn.Module.float(model)  # transformers' own `float` refuses a quantized model


def check_pack_model(model_class, src, inputs, folder):
    """Packs the live model without loss, embeddings too, and saves and loads it."""
    dense, model = (model_class.from_pretrained(src, dtype=torch.bfloat16) for _ in range(2))
    expected = outputs(_widened(dense), inputs)
    try:
        wp.pack_model(model, "lossless").save_pretrained(folder)
        fault = _mismatch(_widened(model), inputs, expected)
        loaded = wp.load_model(folder, device="cpu", dtype=torch.bfloat16)
        return fault or _mismatch(_widened(loaded), inputs, expected) or "runs"
    except Exception as error:
        return _NOTHING if "has no weight that" in str(error) else _raised(error)


def check_architecture(kind, folder):
    """A word for each of `COLUMNS`. Raises `NotBuiltError` if there is no model to check."""
    model_class, inputs = save_small_model(kind, src := folder / "src")
    return [
        *check_compress(model_class, src, inputs, folder / "int4", "int4"),
        *check_compress(model_class, src, inputs, folder / "fp8", "fp8"),
        check_pack_model(model_class, src, inputs, folder / "saved"),
    ]
