"""Puts vLLM into this environment so that it runs with no GPU: without its native libraries.

vLLM does not support that, and it pins other versions than ours, so use an environment of its own.
"""

import email
import re
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

VERSION = "0.35.0"
LEFT_OUT = re.compile(
    r"torch|PyNv|flashinfer|tilelang|nvidia|nvtx|fastsafe|instant|quack|tokenspeed|humming|xgrammar"
)


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "-q"], check=True)


with tempfile.TemporaryDirectory() as folder:
    pip("download", "--no-deps", "--only-binary", ":all:", "-d", folder, f"vllm=={VERSION}")
    with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
        metadata = email.message_from_bytes(wheel.read(f"vllm-{VERSION}.dist-info/METADATA"))
        needs = [need for need in metadata.get_all("Requires-Dist") if "extra ==" not in need]
        ours = ("torch==2.13.0", "triton==3.8.0", "accelerate", "gguf", "pytest", "-e", ".")
        pip("install", *ours, *(need for need in needs if not LEFT_OUT.match(need)))
        pip(
            "install", "--no-deps", next(n for n in needs if n.startswith("xgrammar")).split(";")[0]
        )
        plain = [name for name in wheel.namelist() if not name.endswith(".so")]
        wheel.extractall(sysconfig.get_path("purelib"), plain)
