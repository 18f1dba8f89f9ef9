"""What calibration gains on one model: python -m bench.calibration DATA --score TEXT... [options].

DATA is a calibration file, or `own` for the model's own text, or `none` to round to nearest. The
model is compressed, decoded and run dense in fp32. This prints rows of a Markdown table: the KL
divergence on evenly spaced windows of each text, and the CPU seconds that compressing took.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import weightpress as wp
from bench.quality import MODEL
from weightpress.calibration.samples import make_samples
from weightpress.calibration.text import read_text
from weightpress.checkpoint.io.source import open_source
from weightpress.checkpoint.streamed_model import compute_dtype
from weightpress.engines.generate import load_tokenizer
from weightpress.engines.scoring import score
from weightpress.specs import dtype_name

_SAMPLES, _WINDOWS, _LENGTH = 32, 8, 512


def windows(ids: list[int]) -> list[int]:
    starts = (i * (len(ids) - _LENGTH) // (_WINDOWS - 1) for i in range(_WINDOWS))
    return [token for start in starts for token in ids[start : start + _LENGTH]]


def fitted_ids(model: str, calibration: wp.Calibration) -> list[list[int]]:
    tokenizer = load_tokenizer(model)
    calls = make_samples(calibration, wp.load_model(model), lambda: tokenizer, hold_out=True).fit
    return [row for call in calls for row in call.kwargs["input_ids"].tolist()]


def run_llama_cpp(given: argparse.Namespace, calibration: wp.Calibration, out: Path) -> float:
    """llama-quantize, with an importance matrix from the samples that we would fit to."""
    dense, text, imatrix = map(out.with_name, ("bf16.gguf", "samples.txt", "imatrix.gguf"))
    wp.compress(given.model, dense, "bf16")
    samples = load_tokenizer(given.model).batch_decode(fitted_ids(given.model, calibration))
    text.write_text("".join(samples), encoding="utf-8")
    commands: list[list[str | Path]] = [
        ["llama-imatrix", "-m", dense, "-f", text, "-o", imatrix, "-c", str(_LENGTH), "-t", "1"],
        ["llama-quantize", "--imatrix", imatrix, dense, out, given.format, "1"],
    ]
    started = os.times().children_user
    for command in commands:
        subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL)
    return os.times().children_user - started


def run_peer(given: argparse.Namespace, calibration: wp.Calibration, out: Path) -> float:
    """llm-compressor, with the samples that we would fit to, and computing in the same dtype."""
    samples = out.with_name("samples.json")
    samples.write_text(json.dumps(fitted_ids(given.model, calibration)))
    dtype = dtype_name(compute_dtype(open_source(given.model), torch.device("cpu")))
    script = Path(__file__).with_name("calibration_peer.py")
    command = [given.peer, "-P", script, given.model, samples, out, given.observer, dtype]
    return float(subprocess.check_output(command, text=True).split()[-1])


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--score", type=Path, nargs="+", required=True, metavar="TEXT")
    parser.add_argument("--format")
    parser.add_argument("--max-size")
    parser.add_argument("--embeddings")
    parser.add_argument("--prune")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--stock", action="store_true", help="also score it in stock transformers")
    parser.add_argument("--peer", metavar="PYTHON", help="run llm-compressor's int4 GPTQ instead")
    parser.add_argument("--observer", default="memoryless_minmax", help="the peer's")
    parser.add_argument("--gguf", choices=["ours", "llama.cpp"], help="who writes a GGUF file")
    return parser.parse_args()


def main() -> None:
    given = parse()
    model, data, tokenizer = given.model, given.data, load_tokenizer(given.model)
    texts = [windows(tokenizer(read_text(p), verbose=False)["input_ids"]) for p in given.score]
    fitted = wp.Calibration(None if data == "own" else data, samples=_SAMPLES, length=_LENGTH)

    def show(name: str, compressed: Any) -> None:
        models = [compressed, wp.load_model(model, dtype=torch.float32)]
        found = [f"{score(models, ids, _LENGTH, lambda *_: None).kl:.4f}" for ids in texts]
        print("|", " | ".join([name, Path(data).name, *found, f"{seconds:.0f}"]), "|", flush=True)

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        packed, dense = Path(folder, "packed" + ".gguf" * bool(given.gguf)), Path(folder, "dense")
        started = time.process_time()
        if given.gguf == "llama.cpp":
            seconds = run_llama_cpp(given, fitted, packed)
            name = f"llama.cpp, {given.format}, {wp.inspect(packed).nbytes / 1e6:.1f} MB"
        elif given.peer:
            name, seconds = f"llm-compressor, {given.observer}", run_peer(given, fitted, packed)
        else:
            calibration = None if data == "none" else fitted
            asked = {key: vars(given)[key] for key in ("format", "prune", "max_size", "embeddings")}
            report = wp.compress(model, packed, calibration=calibration, **asked)
            name = f"{given.max_size or given.format or 'int4'}, {report.nbytes / 1e6:.1f} MB"
            seconds = time.process_time() - started
        wp.decompress(packed, dense)
        show(name, wp.load_model(dense, dtype=torch.float32))
        if given.stock:
            show(f"{name}, stock", AutoModelForCausalLM.from_pretrained(packed, dtype="float32"))


if __name__ == "__main__":
    main()
