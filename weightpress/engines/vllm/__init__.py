"""vLLM finds `register` by its entry point. Nothing here is public, and nothing is loaded early."""

import importlib
import importlib.metadata
import warnings

from weightpress.errors import BackendError

__all__: list[str] = []

# The plugin relies on more of vLLM than vLLM keeps stable, so it serves what it was run with.
SERVED = "0.35"


def require_served() -> None:
    version = importlib.metadata.version("vllm")
    if version.split(".")[:2] != SERVED.split("."):
        raise BackendError(
            f"this weightpress can serve models in vLLM {SERVED}, but {version} is installed. "
            "Change one of them, or run `weightpress decompress`"
        )


def register() -> None:
    """Never raises: vLLM must still serve other models."""
    try:
        importlib.import_module("weightpress.engines.vllm._config")
        importlib.import_module("weightpress.engines.vllm._gguf")
    except Exception as error:
        warnings.warn(
            f"weightpress needs vLLM {SERVED}, and cannot join this one: {error}", stacklevel=2
        )
