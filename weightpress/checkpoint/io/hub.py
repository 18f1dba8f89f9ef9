"""Checkpoints on the Hugging Face Hub."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from weightpress.checkpoint.io import filenames
from weightpress.checkpoint.io.filenames import CONFIG, WEIGHTS, WEIGHTS_INDEX, pick_weights
from weightpress.checkpoint.io.safetensors_file import parse_spec
from weightpress.errors import InputError, WeightpressError
from weightpress.specs import Spec


def download(repo: str, revision: str | None = None, cache: str | None = None) -> Path:
    """The folder in the Hub cache that holds the model's weights, config and side files."""
    from huggingface_hub import snapshot_download

    with _hub_errors(repo):
        files = _list_files(repo, revision, cache)
        if isinstance(files, Path):
            return files
        chosen = pick_weights(repo, files)
        patterns = [glob.escape(file) for file in (CONFIG, chosen, *filenames.side_files(files))]
        if chosen.endswith(".index.json"):
            stem, _, suffix = chosen.removesuffix(".index.json").rpartition(".")
            patterns.append(f"{glob.escape(stem)}*.{suffix}")
        path = snapshot_download(repo, revision=revision, cache_dir=cache, allow_patterns=patterns)
        return Path(path)


def read_headers(repo: str) -> tuple[Path | None, dict[str, Spec]] | None:
    """The config file and the tensors' specs, without downloading the weights.

    None if the weights are not standard safetensors files, or if only the local cache answers.
    """
    from huggingface_hub import get_safetensors_metadata, hf_hub_download

    with _hub_errors(repo):
        files = _list_files(repo)
        if isinstance(files, Path) or pick_weights(repo, files) not in (WEIGHTS, WEIGHTS_INDEX):
            return None
        shards = get_safetensors_metadata(repo).files_metadata
        specs = {
            name: parse_spec(name, info.dtype, info.shape)
            for shard in sorted(shards)
            for name, info in shards[shard].tensors.items()
        }
        return Path(hf_hub_download(repo, CONFIG)) if CONFIG in files else None, specs


def _list_files(
    repo: str, revision: str | None = None, cache: str | None = None
) -> list[str] | Path:
    """The repository's files; or, when the Hub does not answer, its folder in the cache."""
    from huggingface_hub import model_info, try_to_load_from_cache

    try:
        return [sibling.rfilename for sibling in model_info(repo, revision=revision).siblings or ()]
    except Exception:
        for file in filenames.STANDARD:
            if isinstance(cached := try_to_load_from_cache(repo, file, cache, revision), str):
                return Path(cached).parent
        raise


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    """Turn any failure to reach the repository into an InputError."""
    try:
        yield
    except WeightpressError:
        raise
    except Exception as error:  # the Hub's errors and its HTTP client's share no base class
        reason = " ".join(str(error).split())
        raise InputError(
            f"source {repo} does not exist here, and cannot be had from the Hugging Face Hub: "
            f"{reason}"
        ) from error
