"""Lets vLLM take a .gguf file as its model.

vLLM wants a folder with a config and a tokenizer, so it gets one that is made from the file's
header. The file stays in `model_weights`, where `VllmLoader` finds it.
"""

import functools
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

from weightpress.checkpoint.dialects.native import Native
from weightpress.checkpoint.io.gguf_file import is_gguf
from weightpress.checkpoint.io.hub import Access
from weightpress.checkpoint.io.source import Address
from weightpress.checkpoint.reader import open_for_tokenizer
from weightpress.engines.vllm import require_served


def _folder_for(at: Address) -> str:
    """Named by its contents, because vLLM's compiled graphs are kept under the model's path."""
    source = open_for_tokenizer(at)
    config = source.config | {"quantization_config": {"quant_method": Native.method}}
    files = {name: path.read_bytes() for name, path in source.side_files.items()}
    files["config.json"] = json.dumps(config).encode()
    digest = hashlib.sha256(b"".join(files.values())).hexdigest()[:32]
    folder = Path(envs.VLLM_CACHE_ROOT, "weightpress", digest)
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():  # another server may be reading them
        (draft := folder / f".{os.getpid()}").write_bytes(data)
        draft.replace(folder / name)
    return str(folder)


def _is_ours(args: Any) -> bool:
    """Unless asked, this leaves a file to another plugin, and to a model that reads it itself."""
    unclaimed = not (args.quantization or args.hf_config_path or "gguf" in QUANTIZATION_METHODS)
    return is_gguf(args.model) and (unclaimed or args.quantization == Native.method)


def _taking_gguf(create: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(create)
    def wrapped(args: Any, *others: Any, **options: Any) -> Any:
        if _is_ours(args):
            require_served()
            file = os.fspath(args.model)
            at = Address(file, args.revision, access=Access(args.download_dir))
            args.model = _folder_for(at)
            args.model_weights = os.path.abspath(file) if os.path.exists(file) else file
            args.served_model_name = args.served_model_name or [file]
        return create(args, *others, **options)

    return wrapped


EngineArgs.create_engine_config = _taking_gguf(EngineArgs.create_engine_config)
EngineArgs.create_model_config = _taking_gguf(EngineArgs.create_model_config)
