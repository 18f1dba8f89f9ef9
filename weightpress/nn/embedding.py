"""`Embedding` and `EmbeddingBag` over a `rowwise` table, whose pruned rows read as zeros.

`Embedding` also takes `lossless` and the quantized formats.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch

from weightpress.backends import Backend, require_backend, resolve_backend
from weightpress.bits import round_into, tile_size, tiles
from weightpress.errors import InputError
from weightpress.formats import rowwise
from weightpress.nn.holder import Holder
from weightpress.nn.lookup import can_look_up, look_up
from weightpress.ops import run_into
from weightpress.packed import Packed, require_tensor, wrap
from weightpress.prepared import Prepared
from weightpress.specs import Spec, Tensors, dtype_name

_MODES = ("sum", "mean", "max")


class _Table(torch.nn.Module):
    """A `rowwise` table. Loading replaces its buffers: a state dict may keep other rows."""

    weight: torch.Tensor
    mapping: torch.Tensor

    def __init__(self, packed: Packed) -> None:
        super().__init__()
        for name, tensor in packed.tensors.items():
            self.register_buffer(name, tensor)

    @property
    def tensors(self) -> Tensors:
        return {"weight": self.weight, "mapping": self.mapping}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        mapping = self.mapping
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self.mapping.dtype != mapping.dtype:  # `Module.type` casts integers too
            self.mapping = mapping.to(self.mapping.device)
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        given = {name: state[prefix + name] for name in self.tensors if prefix + name in state}
        if given:
            given = self.tensors | given
            dense = Spec((len(self.mapping), self.weight.shape[1]), given["weight"].dtype)
            wrap(rowwise.Rowwise(index_dtype=given["mapping"].dtype), given, dense)
            for name, tensor in self.tensors.items():  # not in place: a Packed may share them
                setattr(self, name, tensor.new_empty(given[name].shape))
            state = state | {prefix + name: tensor for name, tensor in given.items()}
        super()._load_from_state_dict(state, prefix, *rest)


class _QuantizedTable(Holder):
    """Its state dict names the format. Pickles name this class."""

    _prefix, _format_key = "packed.", "packed_format"

    def _replace(self, old: Prepared, new: Prepared) -> None:
        if not can_look_up(new._format):
            raise InputError(f"an embedding cannot be in the format {new.format}")
        super()._replace(old, new)


class _Lookup(torch.nn.Module):
    """What `Embedding` and `EmbeddingBag` share: the table, and the checks of indices."""

    _formats = "rowwise"  # in words

    def __init__(self, packed: Packed, *, backend: Backend = "auto") -> None:
        super().__init__()
        require_backend(backend)
        if not (isinstance(packed, Packed) and self._takes(packed)):
            raise InputError(
                f"an embedding needs a Packed in the format {self._formats}, got {packed!r}"
            )
        holder = Holder if packed.format == "lossless" else _QuantizedTable
        self.packed: Any = _Table(packed) if packed.format == "rowwise" else holder(packed, backend)
        self.backend = backend
        self.num_embeddings, self.embedding_dim = packed.shape

    def _takes(self, packed: Packed) -> bool:
        return packed.format == "rowwise"

    def extra_repr(self) -> str:
        table = self.packed
        kind = table._prepared.format if isinstance(table, Holder) else f"kept={len(table.weight)}"
        return f"{self.num_embeddings}, {self.embedding_dim}, {kind}"

    def _integers(self, value: object, role: str) -> torch.Tensor:
        tensor, device = require_tensor(value, role), next(self.packed.buffers()).device
        if tensor.dtype not in (torch.int32, torch.int64) or tensor.device != device:
            raise InputError(
                f"{role} must be int32 or int64 on {device}, "
                f"got {Spec.of(tensor)} on {tensor.device}"
            )
        return tensor.flatten().contiguous()

    def _indices(self, input: torch.Tensor) -> torch.Tensor:
        indices, last = self._integers(input, "input"), self.num_embeddings - 1
        if indices.numel() and _may_sync(indices):
            low, high = torch.stack(indices.aminmax()).tolist()
            if low < 0 or high > last:
                raise InputError(f"input must lie in 0..{last}, got {low}..{high}")
        return indices


def _may_sync(tensor: torch.Tensor) -> bool:
    """Whether the host may read the tensor to check it, which compiling and graph capture forbid.

    Unchecked, an index outside the table counts as a pruned row.
    """
    if torch.compiler.is_compiling():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


class Embedding(_Lookup):
    """Like `torch.nn.Embedding`, for inference."""

    _formats = "rowwise or lossless, or in a quantized one that is not sparse"

    def _takes(self, packed: Packed) -> bool:
        return super()._takes(packed) or can_look_up(packed._format)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        indices = self._indices(input)
        if isinstance(self.packed, Holder):
            rows = look_up(self.packed, indices)
        else:
            rows = _kept_rows(self.packed, indices, self.backend)
        return rows.view(*input.shape, self.embedding_dim)


def _kept_rows(table: _Table, indices: torch.Tensor, backend: Backend) -> torch.Tensor:
    out = table.weight.new_empty((len(indices), table.weight.shape[1]))
    reference = partial(rowwise.look_up, table.tensors, indices=indices)
    if resolve_backend(backend, out.device) == "triton" and out.numel():
        from weightpress.kernels.codecs.rowwise import decoder

        run_into(decoder(table.tensors, out, indices), out, reference)
    else:
        reference(out)
    return out


class EmbeddingBag(_Lookup):
    """Like `torch.nn.EmbeddingBag`, for inference."""

    def __init__(
        self,
        packed: Packed,
        mode: str = "sum",
        *,
        include_last_offset: bool = False,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(packed, backend=backend)
        if mode not in _MODES:
            raise InputError(f"mode must be 'sum', 'mean' or 'max', got {mode!r}")
        if not packed.dtype.is_floating_point:
            raise InputError(f"EmbeddingBag needs a float table, got {dtype_name(packed.dtype)}")
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        indices, tensors = self._indices(input), self.packed.tensors
        offsets, bags = self._offsets(input, offsets)
        weights = None if per_sample_weights is None else self._weights(input, per_sample_weights)
        out: torch.Tensor = self.packed.weight.new_empty((bags, self.embedding_dim))
        reference = partial(_reduce, tensors, indices, offsets, weights, self.mode)
        if resolve_backend(self.backend, out.device) == "triton" and out.numel():
            from weightpress.kernels.embedding.rowwise_bag import job

            run_into(job(tensors, indices, offsets, weights, self.mode, out), out, reference)
        elif out.numel():
            reference(out)
        return out

    def _offsets(self, input: torch.Tensor, given: torch.Tensor | None) -> tuple[torch.Tensor, int]:
        """Where each bag starts, and how many there are."""
        if input.ndim == 2 and given is None:
            return torch.arange(len(input), device=input.device) * input.shape[1], len(input)
        if input.ndim != 1 or given is None or require_tensor(given, "offsets").ndim != 1:
            raise InputError("input must be 2-D with no offsets, or 1-D with 1-D offsets")
        offsets = self._integers(given, "offsets")
        if len(offsets) < self.include_last_offset:
            raise InputError("include_last_offset needs at least one offset")
        if len(offsets) and _may_sync(offsets):
            lengths = offsets.diff(append=offsets.new_full((1,), len(input)))
            if (offsets[0] != 0) | (lengths < 0).any():
                raise InputError(f"offsets must rise from 0 to at most {len(input)}, got {given}")
        return offsets, len(offsets) - self.include_last_offset

    def _weights(self, input: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
        weights = require_tensor(given, "per_sample_weights")
        wanted = Spec(tuple(input.shape), self.packed.weight.dtype)
        if self.mode != "sum":
            raise InputError(f"per_sample_weights need mode 'sum', got {self.mode!r}")
        if Spec.of(weights) != wanted or weights.device != input.device:
            raise InputError(
                f"per_sample_weights must be {wanted} on {input.device}, "
                f"got {Spec.of(weights)} on {weights.device}"
            )
        if given.requires_grad and torch.is_grad_enabled():
            raise InputError("EmbeddingBag gives no gradient for per_sample_weights; detach them")
        return weights.flatten().contiguous()


def _reduce(
    tensors: Tensors,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    weights: torch.Tensor | None,
    mode: str,
    out: torch.Tensor,
) -> None:
    """The reference: each bag is reduced in order, in fp32 or wider, and rounded once.

    The sums are taken on the CPU, because only there does `index_add_` keep that order.
    """
    wide, starts = torch.promote_types(out.dtype, torch.float32), offsets.cpu().long()
    ends = torch.cat([starts[1:], starts.new_full((1,), len(indices))])
    for bags, cols in tiles(out):
        table = {**tensors, "weight": tensors["weight"][:, cols]}
        counts, width = (ends[bags] - starts[bags])[:, None], cols.stop - cols.start
        result = counts.new_zeros((len(counts), width), dtype=wide)
        if mode == "max":
            result.masked_fill_(counts > 0, -torch.inf)
        step, stop = max(tile_size(result.device) // width, 1), int(ends[bags.stop - 1])
        for start in range(int(starts[bags.start]), stop, step):
            span = slice(start, min(start + step, stop))
            rows = out.new_empty((span.stop - start, width), dtype=wide)
            rowwise.look_up(table, rows, indices[span])
            if weights is not None:
                rows *= weights[span, None]
            positions = torch.arange(start, span.stop, device="cpu")
            bag = torch.searchsorted(ends[bags], positions, right=True)
            if mode == "max":
                result.scatter_reduce_(0, bag[:, None].expand_as(rows), rows.cpu(), "amax")
            else:
                result.index_add_(0, bag, rows.cpu())
        if mode == "mean":
            result /= counts.clamp(min=1)
        round_into(out[bags, cols], result + 0.0)
