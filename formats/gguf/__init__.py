"""llama.cpp's block formats, `q4_0` to `gguf-mxfp4`.

    blocks   uint8 [N, the bytes of a row]   each row's blocks in turn, as in a GGUF file

`quant/gguf_blocks.py` describes the blocks, and `blocks` packs them. Their scales and codes come
from `direct`, which gives llama.cpp's bytes, or from `search`.
"""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar

import torch

from weightpress.autotune.space import Job
from weightpress.bits import cdiv, round_into, same_bits, tiles
from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.formats.common.quantized import unstorable
from weightpress.formats.common.validation import require_finite, require_matrix, require_specs
from weightpress.formats.gguf import blocks, direct, search
from weightpress.formats.gguf.blocks import Scales, raised_by
from weightpress.quant.elements import E2M1, IQ4
from weightpress.quant.gguf_blocks import BLOCK_TYPES, BlockType
from weightpress.quant.granularity import Granularity
from weightpress.quant.scheme import Scheme
from weightpress.quant.weight import QData, QuantizedWeight, StoredCodes
from weightpress.specs import FLOATS, Spec, Tensors


class GgufFormat(Format):
    # How much an error in each column costs, [K]: the mean square of its inputs.
    importance: torch.Tensor | None = dataclasses.field(default=None, compare=False)

    block: ClassVar[BlockType]

    def __post_init__(self) -> None:
        given = self.importance
        if given is not None and not (
            isinstance(given, torch.Tensor) and given.is_floating_point()
        ):
            got = Spec.of(given) if isinstance(given, torch.Tensor) else type(given).__name__
            raise InputError(f"{self.name}: option importance must be a float tensor, got {got}")

    def as_stored(self) -> "GgufFormat":
        return type(self)()

    def __str__(self) -> str:
        return self.name

    @property
    def group(self) -> int:
        """What K must divide by."""
        return self.block.size

    @property
    def scheme(self) -> Scheme:
        """The element and the groups. The scales are not the ones that this would choose."""
        return Scheme(self.block.element, Granularity(1, self.block.group), self.block.m is None)

    @property
    def searches(self) -> bool:
        if self.block.element is E2M1 or self.block.element.bits == 8:
            return False
        return self.importance is not None or self.block.size > 32 or self.block.element is IQ4

    def check(self, weight: Spec) -> None:
        require_matrix(self, weight, FLOATS)
        if (K := weight.shape[1]) % self.group:
            raise InputError(f"{self.name} needs K to divide by {self.group}, got K = {K}")
        if self.importance is not None and self.importance.shape != (K,):
            raise InputError(f"importance must be [{K}], got {Spec.of(self.importance)}")

    def fit(self, weight: Spec) -> Spec:
        N, K = weight.shape
        return Spec((N, cdiv(K, self.group) * self.group), weight.dtype)

    def specs(self, weight: Spec) -> dict[str, Spec]:
        N, K = weight.shape
        return {"blocks": Spec((N, K // self.group * self.block.nbytes), torch.uint8)}

    def validate(self, tensors: Tensors, weight: Spec) -> Tensors:
        require_specs(self, tensors, self.specs(weight), weight)
        return tensors

    def _importance(self, device: torch.device) -> torch.Tensor | None:
        """In fp32, at most 1, and never so small that a search underflows."""
        if self.importance is None or not self.importance.numel():
            return None
        given = self.importance.detach().to(device, torch.float64)
        if not (given.isfinite() & (given >= 0)).all():
            raise InputError("importance must be finite, and not negative")
        return (given / given.max()).nan_to_num(1).clamp(min=2.0**-30).float()

    def _tiles(
        self, stored: torch.Tensor, dense: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, slice]]:
        """Bounded views of the blocks' bytes and of their weights, and the weights' columns."""
        size, nbytes = self.group, self.block.nbytes
        for rows, cols in tiles(dense, size):
            own = slice(cols.start // size * nbytes, cols.stop // size * nbytes)
            yield stored[rows, own], dense[rows, cols], cols

    def encode(self, weight: torch.Tensor) -> Tensors:
        tensors, importance = self._allocate(weight), self._importance(weight.device)
        for data, tile, cols in self._tiles(tensors["blocks"], weight):
            x = tile.float().reshape(-1, self.group)
            if self.searches:
                costs = None if importance is None else importance[cols].expand_as(tile)
                fields = search.quantize(self.block, x, costs)
            else:
                fields = direct.quantize(self.block, x)
            data.copy_(blocks.pack(self.block, *fields).view(data.shape))
        return tensors

    def decode(self, tensors: Tensors, out: torch.Tensor) -> None:
        for data, tile, _ in self._tiles(tensors["blocks"], out):
            values = blocks.dequantize(self.block, data.reshape(-1, self.block.nbytes))
            round_into(tile, values.view(tile.shape))

    def check_finite(self, weight: torch.Tensor, tensors: Tensors) -> None:
        # A NaN or an infinity always reaches its scale, so only then is the weight read again.
        block, data = self.block, tensors["blocks"]
        if not data.numel():
            return
        if block.element is E2M1:
            if data.view(-1)[:: block.nbytes].clone().max() >= 253:
                require_finite(self.name, weight)
            return
        halves = data.view(-1).view(torch.float16)
        starts = (at // 2 for at in (block.d, block.m) if at is not None)
        if not torch.stack(
            [halves[at :: block.nbytes // 2].isfinite().all() for at in starts]
        ).all():
            require_finite(self.name, weight)
            raise InputError(
                f"{self.name}: a weight is too large for the float16 scale of its block"
            )

    def encoder(self, weight: torch.Tensor) -> Job[Tensors]:
        from weightpress.kernels.codecs.gguf.encode import encoder

        return encoder(self.block, weight, self.searches, self._importance(weight.device))

    def decoder(self, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
        from weightpress.kernels.codecs.gguf.decode import decoder

        return decoder(self.block, tensors["blocks"], out)

    def to_quantized(self, tensors: Tensors, weight: Spec, use_kernels: bool) -> QuantizedWeight:
        (N, K), block, data = weight.shape, self.block, tensors["blocks"]
        element, count = block.element.container, K // block.group
        d, m, a, b = blocks.read_scales(block, data.reshape(-1, block.nbytes))
        if block.element is E2M1:
            # The exponent of a tiny block can wrap to 255, over zeros. As e8m0 that is infinite.
            wrapped = (d[:, 0] == 255).nonzero()[:, 0]
            d[wrapped[~data.reshape(-1, block.nbytes)[wrapped, 1:].bool().any(1)]] = 254

        def table(values: torch.Tensor | None) -> torch.Tensor | None:
            if values is None or not K:
                return None if values is None else values.new_ones(N, 1)
            return values.expand(-1, block.size // block.group).reshape(N, count)

        def read(rows: slice) -> torch.Tensor:
            codes = blocks.read_codes(block, data[rows].reshape(-1, block.nbytes)).view(-1, K)
            return element.to_fields(codes - raised_by(block))

        def source() -> StoredCodes:
            from weightpress.kernels.codecs.gguf.decode import unpack_codes

            return StoredCodes(unpack_codes(block, data), 8, -raised_by(block), 8 * K)

        return QuantizedWeight(
            "plain",
            element.name,
            N,
            K,
            data.device,
            (QData(read, source),),
            table(d),
            groups=torch.arange(K, device="cpu") // block.group if count > 1 else None,
            byte_scales="e8m0" * (block.element is E2M1),
            dtype=weight.dtype,
            narrow_bits=block.element.bits * (element is not block.element),
            offsets=table(m if b is None else _negated(m)),
            scale_factors=table(a),
            offset_factors=table(b),
        )

    def from_quantized(self, weight: QuantizedWeight) -> tuple[Format, Tensors]:
        block, N, K = self.block, weight.N, weight.K
        if K % self.group:
            raise unstorable(self)
        data = torch.empty(
            self.specs(weight.spec)["blocks"].shape, dtype=torch.uint8, device=weight.device
        )
        scales = self._scales_of(weight) if N * K else None
        for rows, _, codes in weight.pieces() if scales else ():
            own = slice(rows.start * K // self.group, rows.stop * K // self.group)
            raised = (codes.view(torch.uint8) + raised_by(block)).reshape(-1, self.group)
            parts = Scales(*(None if table is None else table[own] for table in scales or ()))  # type: ignore[arg-type]
            data[rows] = blocks.pack(block, raised, parts).view(len(codes), -1)
        return self.as_stored(), {"blocks": data}

    def _scales_of(self, weight: QuantizedWeight) -> Scales:
        """Raises unless the weight's codes and tables are those of this type."""
        block, kind = self.block, torch.uint8 if self.block.element is E2M1 else torch.float16
        tables = weight.scales, weight.offsets, weight.scale_factors, weight.offset_factors
        has = [True, block.m is not None, bool(block.factors), bool(block.m and block.factors)]
        alike = weight.element == block.element.container.name and weight.bits <= block.element.bits
        if not alike or weight.zeros is not None or [t is not None for t in tables] != has:
            raise InputError(f"{self.name} cannot hold these {weight.element} codes and scales")

        def by_block(table: torch.Tensor | None, shared: bool) -> torch.Tensor | None:
            if table is None:
                return None
            if (regular := weight.regular(table, block.group)) is None:
                raise unstorable(self)
            regular = regular.reshape(-1, block.size // block.group)
            if shared and not (table.dtype == kind and same_bits(regular[:, 1:], regular[:, :-1])):
                raise unstorable(self)
            return regular[:, :1] if shared else regular

        d, m, a, b = map(by_block, tables, (True, True, False, False))
        assert d is not None
        return Scales(d, m if b is None else _negated(m), a, b)


def _negated(halves: torch.Tensor | None) -> torch.Tensor | None:
    """Keeps the other bits of a NaN."""
    return None if halves is None else (halves.view(torch.int16) ^ -0x8000).view(torch.float16)


def _format(block: BlockType) -> type[GgufFormat]:
    name = "gguf-mxfp4" if block.element is E2M1 else block.name.lower()
    return type(block.name, (GgufFormat,), {"name": name, "block": block, "__module__": __name__})


GGUF_FORMATS = {name: _format(block) for name, block in BLOCK_TYPES.items()}
globals().update(GGUF_FORMATS)  # so that pickle finds the classes, which ranks exchange
