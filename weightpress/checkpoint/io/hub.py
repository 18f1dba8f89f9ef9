"""Checkpoints on the Hugging Face Hub."""

import glob
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from weightpress.checkpoint.io.filenames import CONFIG
from weightpress.checkpoint.io.safetensors_file import parse_spec
from weightpress.specs import Spec


@dataclass(frozen=True)
class Access:
    """The options of `from_pretrained` that say how the Hub is reached, under the same names."""

    cache_dir: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    local_files_only: bool = False
    force_download: bool = False


@dataclass
class Repo:
    """One folder of a repository at one revision. Its methods raise the Hub client's errors."""

    id: str
    revision: str | None
    subfolder: str
    access: Access = field(default_factory=Access)
    commit: str | None = None  # that the revision stands for, once the Hub has answered

    def _path(self, file: str) -> str:
        return f"{self.subfolder}/{file}" if self.subfolder else file

    def list_files(self) -> list[str]:
        from huggingface_hub import errors, model_info

        if self.access.local_files_only:
            raise errors.OfflineModeIsEnabled("local_files_only is set")
        info = model_info(self.id, revision=self.revision, token=self.access.token)
        self.commit, prefix = info.sha, self._path("")
        paths = (sibling.rfilename for sibling in info.siblings or ())
        files = sorted(path.removeprefix(prefix) for path in paths if path.startswith(prefix))
        if CONFIG not in files:
            with suppress(errors.EntryNotFoundError):
                self.fetch(CONFIG)  # so that the cache records its absence, for use offline
        return files

    def fetch(self, file: str) -> Path:
        """Download one file. It is asked for by commit, which moves no branch in the cache."""
        from huggingface_hub import hf_hub_download

        path, commit = self._path(file), self.commit or self.revision
        return Path(hf_hub_download(self.id, path, revision=commit, **vars(self.access)))

    def has_cached(self, file: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        where = self._path(file), self.access.cache_dir, self.revision
        return isinstance(try_to_load_from_cache(self.id, *where), str)

    def open(self, file: str) -> Any:
        """One file, of which only what is read is downloaded. It has a `size`."""
        from huggingface_hub import HfFileSystem

        files = HfFileSystem(token=self.access.token)
        return files.open(f"{self.id}/{self._path(file)}", revision=self.revision)

    def download(self, files: Iterable[str], *, local_files_only: bool = False) -> Path:
        """The folder in the cache that holds these files."""
        from huggingface_hub import snapshot_download

        access = Access(self.access.cache_dir, local_files_only=True)
        root = snapshot_download(
            self.id,
            revision=self.revision,
            allow_patterns=[glob.escape(self._path(file)) for file in files],
            **vars(access if local_files_only else self.access),
        )
        return Path(root, self.subfolder)

    def cached(self) -> Path | None:
        """The folder in the cache, with whatever was downloaded before."""
        with suppress(OSError, ValueError):
            if (folder := self.download((), local_files_only=True)).is_dir():
                return folder
        return None

    def read_headers(self, shards: Sequence[str]) -> dict[str, dict[str, Spec]]:
        """The specs of each safetensors file's tensors, without downloading their data."""
        from huggingface_hub import parse_safetensors_file_metadata

        def read(shard: str) -> dict[str, Spec]:
            path, commit = self._path(shard), self.commit or self.revision
            tensors = parse_safetensors_file_metadata(
                self.id, path, revision=commit, token=self.access.token
            ).tensors
            return {name: parse_spec(name, t.dtype, t.shape) for name, t in tensors.items()}

        with ThreadPoolExecutor(8) as pool:
            return dict(zip(shards, pool.map(read, shards), strict=True))

    def is_unavailable(self, error: Exception) -> bool:
        """Whether the Hub did not answer or denied access, so that the cache may stand in."""
        from huggingface_hub import errors

        if isinstance(error, errors.RevisionNotFoundError):
            return False
        return self.commit is None or _status(error) in (401, 403)

    def explain(self, error: Exception) -> str:
        """A sentence that says why the model cannot be had."""
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            return (
                f"{self.id} is a gated model: ask for access on its page on the Hugging Face Hub, "
                "then log in with `hf auth login` or set HF_TOKEN"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self.id} has no revision {self.revision or 'main'}"
        reason = " ".join(str(error).split())
        if self.commit:
            return f"cannot download {self.id} from the Hugging Face Hub: {reason}"
        where = f" at the revision {self.revision}" if self.revision else ""
        return (
            f"source {self.id} does not exist here{where}, and cannot be had from the "
            f"Hugging Face Hub: {reason}"
        )


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
