"""Encoding and decoding one tensor, and packing masks."""

import operator
from collections.abc import Sequence

import torch

from weightpress.bits import cdiv, pack, popcount, unpack
from weightpress.encoding import encode
from weightpress.errors import InputError
from weightpress.ops import decode
from weightpress.packed import from_tensors, require_tensor
from weightpress.specs import Spec, Tensors

Sizes = Sequence[int] | torch.Tensor


def bitmask_compress(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The nonzeros, the bitmask and the row offsets."""
    parts = encode(tensor, "bitmask").tensors
    return parts["compressed"], parts["bitmask"], parts["row_offsets"]


def bitmask_decompress(
    values: torch.Tensor, bitmasks: torch.Tensor, original_shape: Sizes
) -> torch.Tensor:
    shape = sizes_of(original_shape)
    counts = popcount(_require_mask(bitmasks, shape)).sum(-1)
    parts = {"bitmask": bitmasks, "row_offsets": counts.cumsum(0) - counts}
    return decode_parts("bitmask", shape, values, parts)


def sparse24_bitmask_compress(
    tensor: torch.Tensor, sparsity_structure: object = "2:4"
) -> tuple[torch.Tensor, torch.Tensor]:
    """The two largest magnitudes of every four, and their bitmask."""
    if getattr(sparsity_structure, "value", sparsity_structure) != "2:4":
        raise InputError(f"sparsity_structure must be '2:4', got {sparsity_structure!r}")
    if not (isinstance(tensor, torch.Tensor) and tensor.is_meta):
        tensor = require_tensor(tensor, "weight")
    N, K = _require_24_shape(tensor.shape)
    if tensor.is_meta:
        return tensor.new_empty(N, K // 2), tensor.new_empty(N, cdiv(K, 8), dtype=torch.uint8)
    # If K % 4 == 2, the 2:4 groups cross row ends, so encode the weight as a single row.
    parts = encode(tensor.reshape(1, N * K) if K % 4 else tensor, "sparse24", prune=True).tensors
    mask = _reshape_mask(parts["bitmask"], (1, N * K), (N, K)) if K % 4 else parts["bitmask"]
    return parts["compressed"].view(N, K // 2), mask


def sparse24_bitmask_decompress(
    values: torch.Tensor, bitmasks: torch.Tensor, original_shape: Sizes
) -> torch.Tensor:
    N, K = shape = _require_24_shape(sizes_of(original_shape))
    if require_tensor(values, "values").numel() != N * K // 2:
        raise InputError(f"shape {[N, K]} needs {N * K // 2} values, got {Spec.of(values)}")
    if K % 4:
        N, K = 1, N * K
        bitmasks = _reshape_mask(bitmasks, shape, (N, K))
    dense = decode_parts("sparse24", [N, K], values.reshape(N, K // 2), {"bitmask": bitmasks})
    return dense.view(shape)


def get_24_bytemasks(tensor: torch.Tensor) -> torch.Tensor:
    """True at the two largest magnitudes of every four elements, in row-major order."""
    if (count := require_tensor(tensor, "tensor").numel()) % 4:
        raise InputError(f"2:4 needs a multiple of 4 elements, got {Spec.of(tensor)}")
    _, mask = sparse24_bitmask_compress(tensor.reshape(1, count))
    return unpack_bitmasks(mask, (1, count)).view(tensor.shape)


def pack_bitmasks(bytemasks: torch.Tensor) -> torch.Tensor:
    """[..., K] as uint8 [..., ceil(K / 8)], lowest bit first."""
    if not require_tensor(bytemasks, "bytemasks").ndim:
        raise InputError(f"bytemasks must have rank 1 or more, got {Spec.of(bytemasks)}")
    leading, K = bytemasks.shape[:-1], bytemasks.shape[-1]
    packed = pack(bytemasks.bool().view(torch.uint8).reshape(leading.numel(), K), 1)
    return packed.contiguous().view(*leading, cdiv(K, 8))


def unpack_bitmasks(packed_bitmasks: torch.Tensor, original_shape: Sizes) -> torch.Tensor:
    """The inverse of `pack_bitmasks`, as bool."""
    shape = sizes_of(original_shape)
    mask = _require_mask(packed_bitmasks, shape)
    rows = mask.reshape(mask.shape[:-1].numel(), mask.shape[-1])
    return unpack(rows, 1, slice(0, shape[-1])).bool().reshape(shape)


def _reshape_mask(mask: torch.Tensor, old: tuple[int, int], new: tuple[int, int]) -> torch.Tensor:
    """Repack the bitmask of a tensor of shape `old` for the same elements in shape `new`."""
    return pack_bitmasks(unpack_bitmasks(mask, old).reshape(new))


def decode_parts(format: str, shape: Sizes, values: torch.Tensor, parts: Tensors) -> torch.Tensor:
    """Validate and decode `values` with the format's other stored tensors, `parts`."""
    shape = sizes_of(shape)
    sizes = torch.tensor(shape, device=require_tensor(values, "compressed").device)
    stored = {"shape": sizes if format == "bitmask" else sizes[:, None], "compressed": values}
    return decode(from_tensors(format, stored | parts, shape=shape, dtype=values.dtype))


def sizes_of(shape: Sizes) -> list[int]:
    """A shape, given as a sequence or a tensor, as a checked list of ints."""
    listed = shape.flatten().tolist() if isinstance(shape, torch.Tensor) else shape
    try:
        sizes = [operator.index(size) for size in listed]
    except TypeError:
        sizes = []
    if not sizes or min(sizes) < 0:
        raise InputError(f"shape must be one or more non-negative integers, got {listed!r}")
    return sizes


def _require_mask(mask: torch.Tensor, shape: list[int]) -> torch.Tensor:
    needed = Spec((*shape[:-1], cdiv(shape[-1], 8)), torch.uint8)
    if Spec.of(require_tensor(mask, "bitmask")) != needed:
        raise InputError(f"shape {shape} needs the bitmask to be {needed}, got {Spec.of(mask)}")
    return mask


def _require_24_shape(shape: Sequence[int]) -> tuple[int, int]:
    if len(shape) != 2 or shape[1] % 2 or shape[0] * shape[1] % 4:
        raise InputError(
            f"2:4 needs a weight [N, K] with K even and N * K % 4 == 0, got {list(shape)}"
        )
    return shape[0], shape[1]
