import os
import shutil
import subprocess
import venv
import zipfile
from pathlib import Path

import pytest
import torch

import weightpress as wp
from tests.checkpoint.models import llama, save
from tests.support import ROOT, run_python


@pytest.fixture
def tree(tmp_path):
    junk = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "tests")
    return shutil.copytree(ROOT, tmp_path / "tree", symlinks=True, ignore=junk)


def assert_installs(requirement, tmp_path):
    """Into an environment that has all of this one's packages but ours and Triton."""
    venv.create(home := tmp_path / "env")
    site, python = next(home.glob("lib/*/site-packages")), home / "bin" / "python"
    for package in Path(torch.__file__).parents[1].iterdir():
        if "weightpress" not in package.name and not package.name.startswith("triton"):
            (site / package.name).symlink_to(package)
    src, clean = save(tmp_path / "src", *llama()), os.environ | {"PYTHONPATH": ""}

    def run(*command):
        return subprocess.run(command, cwd=home, env=clean, capture_output=True, text=True)

    done = run(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", requirement)
    assert done.returncode == 0, done.stderr
    command = (home / "bin" / "weightpress", "compress", src)
    done = run(*command, "out", "--report", "page.html", "--device", "cpu")
    assert done.returncode == 0, done.stderr
    assert wp.verify(src, home / "out").ok
    assert "needs the triton package" in run(*command, "other", "--backend", "triton").stderr
    linked = [p for name in ("kernels", "formats", "autotune") for p in (ROOT / name).glob("*.py")]
    assert all((site / "weightpress" / path.relative_to(ROOT)).is_file() for path in linked)


def test_the_wheel_works_outside_the_checkout_and_without_triton(tree, tmp_path):
    pytest.importorskip("build")
    run = run_python("-m", "build", "--no-isolation", "--outdir", tmp_path, tree)
    assert run.returncode == 0, run.stdout + run.stderr
    (wheel,) = tmp_path.glob("*.whl")
    assert all(name.startswith("weightpress") for name in zipfile.ZipFile(wheel).namelist())
    assert_installs(wheel, tmp_path)


@pytest.mark.full
def test_it_installs_from_a_git_url(tree, tmp_path):
    for step in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=a", "-c", "user.email=a", "commit", "-m."],
    ):
        subprocess.run(["git", *step], cwd=tree, check=True, capture_output=True)
    assert_installs(f"git+{tree.as_uri()}", tmp_path)
