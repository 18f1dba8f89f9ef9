"""Gathers the peers' wheels for a GPU machine with no network: python -m bench.wheels FOLDER."""

import argparse
import subprocess
import sys
from pathlib import Path

# Each peer, then those of its needs that a machine with torch and transformers may lack.
_WHEELS = (
    "humming-kernels==0.1.21.post1",
    "torchao==0.18.0",
    "compressed-tensors==0.21.0 pydantic==2.12.5 pydantic-core==2.41.5 annotated-types",
    "typing-inspection typing-extensions loguru",
    "bitsandbytes==0.50.2",
    "greenlet",  # which calibration needs
    "dfloat11==0.5.0 dahuffman==0.4.2 setuptools==80.9.0",  # which still has pkg_resources
)
_SOURCES = ("gemlite==0.6.0.post2",)  # pure Python, but published without a wheel
_PLATFORMS = [f"manylinux_2_{glibc}_x86_64" for glibc in range(17, 36)] + ["manylinux2014_x86_64"]
_MOST_BYTES = 60 * 10**6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python-version", default="3.12", help="of the GPU machine")
    arguments = parser.parse_args()
    folder, pip = arguments.folder, [sys.executable, "-m", "pip", "--quiet"]

    download = ["download", "--no-deps", "--only-binary=:all:", "--dest", folder]
    download += ["--python-version", arguments.python_version]
    download += [f"--platform={platform}" for platform in _PLATFORMS]
    subprocess.run([*pip, *download, *" ".join(_WHEELS).split()], check=True)
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, *_SOURCES], check=True)

    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    print(f"{len(sizes)} wheels in {folder}, {sum(sizes) / 1e6:.1f} MB")
    if sum(sizes) > _MOST_BYTES:
        sys.exit(f"that is over {_MOST_BYTES / 1e6:.0f} MB; does the folder hold other wheels?")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
