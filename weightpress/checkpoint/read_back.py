"""Reads a planned checkpoint's headers before it is written, so that no output is unreadable."""

from weightpress.checkpoint.dialects.manifest import Manifest, make_manifest
from weightpress.checkpoint.dialects.registry import quantization_config, read_packed
from weightpress.checkpoint.io.source import Json, Source
from weightpress.errors import InputError
from weightpress.planning.plan import Plan


def require_readable(manifest: Manifest) -> Manifest:
    """Return `manifest`, but raise what the reader would raise at its checkpoint."""
    specs = {key: spec for weight in manifest.weights for key, spec in weight.stored.items()}
    source = Source("the output could not be read back", manifest.config, specs, headers_only=True)
    if config := quantization_config(source):
        read_packed(source, config)
    return manifest


def readable_manifest(plan: Plan, model: Json, native_only: bool = False) -> Manifest:
    """As `make_manifest`, but in our own dialect if a peer's would be ambiguous.

    A peer's dialect tells packed tensors by their names and dtypes, which a dense tensor may share.
    """
    manifest = make_manifest(plan, model, native_only)
    try:
        return require_readable(manifest)
    except InputError as error:
        ours = require_readable(make_manifest(plan, model, native_only=True))
        warning = (
            f"In the usual layout {error}. So the output is marked for weightpress, and stock "
            "transformers and vLLM will refuse it. `wp.load_model` runs it."
        )
        return ours._replace(warnings=[warning])
