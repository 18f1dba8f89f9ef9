"""Writes OUT, so that it appears whole or not at all."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from weightpress.checkpoint import gptq, tensorfile
from weightpress.checkpoint.filenames import CONFIG, INDEX, WEIGHTS
from weightpress.checkpoint.source import Json, Location, Source
from weightpress.checkpoint.tensorfile import Slot
from weightpress.errors import InputError, WeightpressError
from weightpress.formats.base import Spec

SHARD_BYTES = 5 * 10**9


def require_free(out: Location, ours: Path | None = None) -> Path:
    """`out` as an absolute path, if nothing is there but an empty folder."""
    if not os.fspath(out):
        raise InputError("the output needs a name, got an empty one")
    path = Path(os.path.realpath(os.path.expanduser(out)))
    if path.exists() and not path.is_dir():
        raise InputError(f"output {out} exists and is not a folder")
    if path.is_dir() and (held := sorted(p.name for p in path.iterdir() if p != ours)):
        more = f" and {len(held) - 3} more" if len(held) > 3 else ""
        raise InputError(
            f"output {out} is not empty: it holds {', '.join(held[:3])}{more}. "
            "Name a new or empty folder"
        )
    return path


@contextmanager
def write_checkpoint(
    out: Path, source: Source, config: Json, layers: Sequence[Mapping[str, Spec]]
) -> Iterator[dict[str, Slot]]:
    """Yield a slot for every tensor of `layers`; publish the folder once the block succeeds."""
    with _staged(out) as folder:
        for name, path in source.side_files.items():
            if name in gptq.SIDE_FILES:  # it describes the source's weights
                continue
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
        if config:
            _write_json(folder / CONFIG, config)
        yield _create_shards(folder, layers)


def _create_shards(folder: Path, layers: Sequence[Mapping[str, Spec]]) -> dict[str, Slot]:
    """A layer's tensors stay in one shard."""
    shards: list[dict[str, Spec]] = [{}]
    filled = 0
    for layer in layers:
        size = sum(spec.nbytes for spec in layer.values())
        if filled and filled + size > SHARD_BYTES:
            shards.append({})
            filled = 0
        shards[-1].update(layer)
        filled += size
    if len(shards) == 1:
        return tensorfile.create(folder / WEIGHTS, shards[0])

    slots = {}
    for number, shard in enumerate(shards, 1):
        path = folder / f"model-{number:05}-of-{len(shards):05}.safetensors"
        slots.update(tensorfile.create(path, shard))
    index = {
        "metadata": {"total_size": sum(slot.spec.nbytes for slot in slots.values())},
        "weight_map": {name: slots[name].path.name for name in sorted(slots)},
    }
    _write_json(folder / ("model" + INDEX), index)
    return slots


def _write_json(path: Path, content: Json) -> None:
    path.write_bytes(json.dumps(content, indent=2).encode() + b"\n")


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    # An existing folder may be a mount point or someone's working directory, so it is filled
    # rather than replaced.
    existed = out.is_dir()
    new_parents = [parent for parent in out.parents if not parent.exists()]
    stage = (out if existed else out.parent) / f".weightpress-partial-{uuid.uuid4().hex[:8]}"
    moved: list[Path] = []
    try:
        stage.mkdir(parents=True)
        yield stage
        for path in stage.rglob("*"):
            if path.is_file():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
        require_free(out, stage)
        if not existed:
            stage.rename(out)
            return
        # Loaders look for the single file or the index, so that comes last.
        for path in sorted(stage.iterdir(), key=lambda p: p.name.endswith((WEIGHTS, INDEX))):
            moved.append(path.rename(out / path.name))
        stage.rmdir()
    except BaseException as error:
        for path in moved:
            with suppress(OSError):
                path.rename(stage / path.name)
        shutil.rmtree(stage, ignore_errors=True)
        for parent in new_parents:
            with suppress(OSError):
                parent.rmdir()
        if isinstance(error, OSError):
            raise WeightpressError(f"cannot write {out}: {error}") from error
        raise
