"""A model's folder on this machine, which may lie in a cache of the Hub."""

import os
from pathlib import Path

from weightpress.checkpoint.io.filenames import CONFIG, FINISHED, PARTIAL, is_hidden
from weightpress.errors import InputError


def list_files(folder: Path) -> list[str]:
    """Every file below `folder`, and with a final slash each folder that is not entered.

    Those are the hidden and the unreadable folders, and links, but for top-level ones that do not
    lead upward. An unfinished output is no part of the source that it lies in, and is not listed.
    """
    found, pending, root = [], [""], folder.resolve()
    while pending:
        prefix = pending.pop()
        for entry in os.scandir(folder / prefix):
            name, path = prefix + entry.name, Path(entry)
            if not os.path.isdir(path):
                found.append(name)
            elif (
                is_hidden(name)
                or not os.access(path, os.R_OK | os.X_OK)
                or (entry.is_symlink() and (prefix or root.is_relative_to(path.resolve())))
            ):
                found.append(f"{name}/")
            elif not any((path / mark).exists() for mark in (PARTIAL, FINISHED)):
                pending.append(f"{name}/")
    return sorted(found)


def snapshot(folder: Path, revision: str | None) -> Path:
    """The model's snapshot if `folder` is a repository in a Hub cache, and else `folder`."""
    if not (folder / "snapshots").is_dir() or (folder / CONFIG).exists():
        if revision is not None:
            raise InputError(f"a revision needs a Hub id, and {folder} is a local folder")
        return folder
    found, ref = sorted((folder / "snapshots").iterdir()), folder / "refs" / (revision or "main")
    if commit := ref.read_bytes().strip() if ref.is_file() else (revision or "").encode():
        found = [path for path in found if path.name.encode() == commit]
    if revision and not found:
        raise InputError(f"{folder} holds no snapshot of the revision {revision}")
    if len(found) != 1:
        raise InputError(f"{folder} is part of a Hub cache; name one folder of its snapshots")
    return found[0]


def repository_of(folder: Path) -> str | None:
    """The Hub id of the model whose snapshot holds `folder`, if it lies in a cache of the Hub."""
    for snapshots in folder.resolve().parents:
        if snapshots.name == "snapshots" and snapshots.parent.name.startswith("models--"):
            return snapshots.parent.name.removeprefix("models--").replace("--", "/")
    return None


def may_lack_config(folder: Path) -> bool:
    """Whether `folder` is part of a snapshot whose config.json was never asked of the Hub.

    The cache records each file that the Hub does not have.
    """
    folder = folder.resolve()
    for snapshots in folder.parents:
        if snapshots.name == "snapshots" and snapshots.parent.name.startswith("models--"):
            absent = snapshots.with_name(".no_exist") / folder.relative_to(snapshots)
            return not (absent / CONFIG).exists()
    return False
