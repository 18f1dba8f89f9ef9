"""Size and perplexity of every format on one model: python -m bench.quality TEXT [FORMAT...].

The model is compressed, decoded and then run dense, so each figure is the format's and not a
kernel's. This prints a Markdown table.
"""

import argparse
import math
import tempfile
import warnings
from pathlib import Path

import torch

import weightpress as wp
from weightpress.calibration.text import read_text
from weightpress.checkpoint.report import Report
from weightpress.engines.generate import load_tokenizer
from weightpress.engines.scoring import default_context, score
from weightpress.formats.registry import make_format

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pruning(name: str) -> float | str | None:
    """The `prune` setting that a sparse format needs before it saves any bytes."""
    if name.startswith("sparse24"):
        return "2:4"
    return (0.9 if name == "csr" else 0.5) if make_format(name, {}).sparse else None


def perplexity(model: str | Path, ids: list[int]) -> float:
    loaded = wp.load_model(model, dtype=torch.float32)
    return score([loaded], ids, default_context(loaded), lambda done, total: None).perplexities[0]


def row(name: str, report: Report, ppl: float) -> str:
    linear = [tensor for tensor in report.tensors if tensor.name.endswith("_proj.weight")]
    bits = 8 * sum(t.nbytes for t in linear) / sum(math.prod(t.shape) for t in linear)
    figure = f"{ppl:.2f}" if ppl < 1000 else f"{ppl:.1e}"
    return f"| {name} | {report.nbytes / 1e6:.1f} | {bits:.2f} | {figure} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("formats", nargs="*", default=wp.list_formats())
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--max-tokens", type=int, default=3072)
    arguments = parser.parse_args()
    model, text = arguments.model, read_text(arguments.text)
    ids = load_tokenizer(model)(text, verbose=False)["input_ids"][: arguments.max_tokens]

    print("| Format | MB | Bits per linear weight | Perplexity |\n" + "| --- " * 4 + "|")
    print(row("the original", wp.inspect(model), perplexity(model, ids)), flush=True)
    for name in arguments.formats:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            packed, dense, prune = Path(folder, "packed"), Path(folder, "dense"), pruning(name)
            report = wp.compress(model, packed, name, prune=prune)
            wp.decompress(packed, dense)
            label = f"`{name}`" + (f", pruned {prune}" if prune else "")
            print(row(label, report, perplexity(dense, ids)), flush=True)


if __name__ == "__main__":
    main()
