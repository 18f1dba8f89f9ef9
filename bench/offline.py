"""Time and memory of whole commands: python -m bench.offline [--times 1 10] [--peer PYTHON].

The model's blocks are repeated to make it larger. `--peer` names an interpreter that has
llm-compressor. Everything is written under TMPDIR. It prints a Markdown table.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.quality import MODEL
from bench.steps import Row
from weightpress.checkpoint.io import safetensors_file
from weightpress.checkpoint.io.source import open_source

_GROUP = 64
_PEER = f"""
import sys
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from llmcompressor import model_free_ptq
weights = QuantizationArgs(num_bits=4, strategy="group", group_size={_GROUP})
scheme = QuantizationScheme(targets=["Linear"], weights=weights)
model_free_ptq(*sys.argv[1:], scheme=scheme, ignore=["lm_head", "model.embed_tokens"])
"""


def enlarge(model: str, folder: Path, times: int) -> int:
    """Write one file of at least `times` the model's bytes, and return its size."""
    source = open_source(model)
    origins, depth = {name: name for name in source.specs}, source.config["num_hidden_layers"]
    layers, wanted = depth, times * sum(spec.nbytes for spec in source.specs.values())
    while sum(source.specs[origin].nbytes for origin in origins.values()) < wanted:
        old, new = f".layers.{layers % depth}.", f".layers.{layers}."
        origins |= {name.replace(old, new): name for name in source.specs if old in name}
        layers += 1
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(source.config | {"num_hidden_layers": layers}))
    path, specs = folder / "model.safetensors", {k: source.specs[o] for k, o in origins.items()}
    for name, location in safetensors_file.create(path, specs).items():
        location.write(source.read(origins[name]))
    return path.stat().st_size


def measure(command: list[str], src: Path) -> tuple[float, int]:
    """Seconds, and the most bytes resident. The source starts outside the page cache."""
    os.sync()
    for path in src.glob("*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with tempfile.NamedTemporaryFile("r") as usage:
        started = time.perf_counter()
        # getrusage would start a child's peak from this process's, so GNU time measures it.
        timed = ["/usr/bin/time", "-f", "%M", "-o", usage.name, *command]
        subprocess.run(timed, check=True, capture_output=True)
        return time.perf_counter() - started, int(usage.read()) * 1024


def run(
    model: str = MODEL,
    sizes: Sequence[int] = (1, 10),
    rounds: int = 3,
    peer: str | None = None,
    every_command: bool = False,
) -> Iterator[Row]:
    ours = [sys.executable, "-m", "weightpress"]
    for times in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            src, packed, out = (f"{scratch}/{name}" for name in ("src", "packed", "out"))
            size = enlarge(model, Path(src), times)
            commands = {
                "`cp -r`, then `sync`": ["sh", "-c", 'cp -r "$0" "$1" && sync', src, out],
                "`compress`": [*ours, "compress", src, packed, f"--group-size={_GROUP}"],
            }
            if peer:
                commands["`model_free_ptq`"] = [peer, "-c", _PEER, src, out]
            for name in ("verify", "convert", "decompress") if every_command else ():
                paths = (src, packed) if name == "verify" else (packed, out)
                commands[f"`{name}`"] = [*ours, name, *paths]
            runs: dict[str, list[tuple[float, int]]] = {name: [] for name in commands}
            for _ in range(rounds):
                shutil.rmtree(packed, ignore_errors=True)
                for name, command in commands.items():
                    runs[name].append(measure(command, Path(src)))
                    shutil.rmtree(out, ignore_errors=True)
        for name, found in runs.items():
            seconds, peak = (statistics.median(column) for column in zip(*found, strict=True))
            yield {"bytes": size, "command": name, "seconds": seconds, "peak_bytes": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", metavar="PYTHON")
    parser.add_argument("--all", action="store_true", help="also verify, convert and decompress")
    given = parser.parse_args()
    print("| Source | Command | Seconds | Peak memory |\n" + "| --- " * 4 + "|")
    for row in run(given.model, given.times, given.rounds, given.peer, given.all):
        size, name, seconds, peak = row.values()
        print(f"| {size / 1e9:.2f} GB | {name} | {seconds:.1f} | {peak / 1e6:.0f} MB |")


if __name__ == "__main__":
    main()
