"""DFloat11 on one matrix. Its own interface takes whole models."""

import contextlib
import io
from typing import Any

import torch

_MOST = 1 << 24  # its encoder is a loop in Python over every weight


def encode(weight: torch.Tensor) -> Any:
    """A layer that holds what its decoding hook reads."""
    from dfloat11 import dfloat11 as peer

    if weight.numel() > _MOST:
        raise TimeoutError("its encoder would take minutes at this size")
    flat, layer = weight.cpu().flatten(), torch.nn.Linear(1, 1, bias=False)
    with contextlib.redirect_stdout(io.StringIO()):
        codec, _, table = peer.get_32bit_codec(peer.get_codec(flat)[1])
        threads = peer.threads_per_block[0]
        *parts, _ = peer.encode_weights([flat], codec, peer.bytes_per_thread, threads)
        parts.append(peer.get_luts(table))
    names = ("encoded_exponent", "sign_mantissa", "output_positions", "gaps", "luts")
    del layer.weight
    layer.out_features, layer.in_features = weight.shape
    vars(layer).update(
        {name: part.to(weight.device) for name, part in zip(names, parts, strict=True)},
        shared_mem_size=4 * threads + 4 + 2 * int(parts[2].long().diff().max()),
        hook=peer.get_hook(peer.threads_per_block, peer.bytes_per_thread),
    )
    return layer


def decode(layer: Any) -> torch.Tensor:
    layer.hook(layer, None)
    weight: torch.Tensor = layer.weight
    return weight
