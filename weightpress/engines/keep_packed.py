"""`keep_packed`: makes other libraries' loaders keep compressed weights packed."""

from weightpress.backends import Backend
from weightpress.engines import _plugins


def keep_packed(
    enabled: bool = True, *, backend: Backend = "auto", activations: str | None = "auto"
) -> None:
    """From now on, any `from_pretrained` loads a compressed checkpoint as `load_model` would.

    That includes the libraries that call it, such as sentence-transformers and PEFT. A dense
    checkpoint, a `quant_method` that we do not read, and a call with a `quantization_config` of its
    own are left to the stock loader.
    """
    options = _plugins.LoadOptions(backend, activations)
    if enabled:
        _plugins.import_transformers()
        if _plugins.can_load_in("diffusers"):
            _plugins.import_plugin("diffusers")
    _plugins.everywhere = options if enabled else None
