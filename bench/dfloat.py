"""DFloat11 on one matrix. Its own interface takes whole models."""

import contextlib
import io
from typing import Any

import torch

MOST_WEIGHTS = 1 << 24  # its encoder is a loop in Python over every weight

_PARTS = ("encoded_exponent", "sign_mantissa", "output_positions", "gaps", "luts")
_last: tuple[torch.Tensor, list[torch.Tensor]] | None = None  # a weight and its parts


def _parts_of(peer: Any, flat: torch.Tensor) -> list[torch.Tensor]:
    """The encoded tensors. The last result is kept, because timing needs many copies of it."""
    global _last
    if _last is None or not torch.equal(_last[0], flat):
        with contextlib.redirect_stdout(io.StringIO()):
            codec, _, table = peer.get_32bit_codec(peer.get_codec(flat)[1])
            threads = peer.threads_per_block[0]
            *parts, _ = peer.encode_weights([flat], codec, peer.bytes_per_thread, threads)
            _last = flat, [*parts, peer.get_luts(table)]
    return _last[1]


def encode(weight: torch.Tensor) -> Any:
    """A layer with the attributes that DFloat11's decoding hook reads."""
    from dfloat11 import dfloat11 as peer

    parts, layer = _parts_of(peer, weight.cpu().flatten()), torch.nn.Linear(1, 1, bias=False)
    del layer.weight
    layer.out_features, layer.in_features = weight.shape
    vars(layer).update(
        {name: part.to(weight.device) for name, part in zip(_PARTS, parts, strict=True)},
        shared_mem_size=4 * peer.threads_per_block[0] + 4 + 2 * int(parts[2].long().diff().max()),
        hook=peer.get_hook(peer.threads_per_block, peer.bytes_per_thread),
    )
    return layer


def decode(layer: Any) -> torch.Tensor:
    import cupy

    # DFloat11 launches on CuPy's current stream. A CUDA graph captures only torch's.
    with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
        layer.hook(layer, None)
    weight: torch.Tensor = layer.weight
    return weight
