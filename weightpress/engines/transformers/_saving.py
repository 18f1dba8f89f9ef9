"""transformers' part in saving a packed model: its ties, its offloaded tensors and its configs."""

from functools import partial
from pathlib import Path
from typing import Any

from transformers import modeling_utils

from weightpress.checkpoint.io.filenames import CONFIG
from weightpress.checkpoint.io.source import Json, Location, Source, read_json
from weightpress.engines._saving import dense_tensors, save_packed


def save(model: Any, folder: Location, max_shard_size: int | str, rename: bool) -> Json:
    """Returns the `quantization_config`. `rename` restores the names of the model's checkpoints."""
    ignored = model._keys_to_ignore_on_save or ()
    tensors = {name: t for name, t in dense_tensors(model).items() if name not in ignored}
    dense = {
        name: modeling_utils.load_offloaded_parameter(model, name) if t.is_meta else t
        for name, t in modeling_utils.remove_tied_weights_from_state_dict(tensors, model).items()
    }
    return save_packed(model, folder, max_shard_size, dense, partial(_write_configs, model), rename)


def _write_configs(model: Any, scratch: Path) -> Source:
    """config.json and the files beside it, as transformers writes them."""
    if model.is_remote_code():
        modeling_utils.custom_object_save(model, scratch, config=model.config)
    model.config.dtype, model.config.architectures = model.dtype, [type(model).__name__]
    model.config.save_pretrained(scratch)
    if model.can_generate():
        model.generation_config.save_pretrained(scratch)
    others = {path.name: path for path in scratch.iterdir() if path.name != CONFIG}
    return Source(type(model).__name__, read_json(scratch / CONFIG), {}, side_files=others)
