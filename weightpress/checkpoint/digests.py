"""Digests of stored tensors, by which `verify` checks weights that it cannot encode again.

A config has them by the weights' names. Where the source's tensor is known, its digest follows a
hyphen. All static scales have one digest together.
"""

import hashlib
from collections.abc import Mapping

import torch

STATIC_SCALES = "static scales"
STATIC_SUFFIXES = (".input_scale", ".input_global_scale", ".k_scale", ".v_scale")


def digest_of(tensors: Mapping[str, torch.Tensor] | torch.Tensor) -> str:
    """Of a dense tensor's bytes, or of a format's tensors in the order of their names."""
    parts = (
        [tensors] if isinstance(tensors, torch.Tensor) else [tensors[k] for k in sorted(tensors)]
    )
    digest = hashlib.sha256()
    for tensor in (tensor for tensor in parts if tensor.numel()):
        flat = tensor.detach().cpu().reshape(-1).contiguous()
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
