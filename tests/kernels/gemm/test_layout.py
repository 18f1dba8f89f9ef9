"""The drawing in the docstring of `kernels/gemm` is true of the bytes that `prepare` gives."""

from itertools import product

import torch

import weightpress as wp
from tests.matmul.cases import for_kernels, packed, random
from tests.support import assert_same
from weightpress.kernels import gemm
from weightpress.kernels.gemm import tile_decoder
from weightpress.layouts.tensor_core.interleave import interleaves, table
from weightpress.quant.elements import ELEMENTS


def owners():
    for half, g, t, j, p, h in product(*map(range, (2, 8, 4, 4, 4, 2))):
        yield (8 * half + g, 32 * j + 8 * p + 2 * t + h), half, 4 * g + t, j, p, h


def test_a_block_of_int4():
    (order,) = interleaves("plain", ELEMENTS["int4"])
    sources = table(order, torch.device("cpu")).view(8, 2, 32, 4).tolist()
    for (row, column), half, lane, j, p, h in owners():
        assert sources[p + 4 * h][half][lane][j] == 128 * row + column
    drawn = next(line for line in gemm.__doc__.splitlines() if "column     25" in line)
    columns = [int(text) for text in drawn.split() if text.isdigit()]
    assert columns == [nibble[0][0][0] for nibble in reversed(sources)]


def test_blocks_of_bf16():
    dense = random(32, 256)
    codes = for_kernels(wp.encode(dense, "rowwise"))._parts["codes"]
    block = codes[1, 0].view(torch.uint8).view(2, 2, 2, 32, 4, 4).numpy()
    found = torch.empty(16, 128, 2, dtype=torch.uint8)
    for cell, half, lane, j, p, h in owners():
        found[cell] = torch.from_numpy(block[:, p // 2, half, lane, j, 2 * (p % 2) + h])
    assert_same(found.view(torch.bfloat16)[..., 0], dense[16:, :128])


def test_every_element_type_has_its_conversions():
    assert set(tile_decoder._CONVERSIONS) == set(ELEMENTS)


def test_layouts_that_differ_only_in_size_share_a_decoder():
    small, large = (for_kernels(packed("int4", (N, 256)))._layout for N in (16, 48))
    decoders = [tile_decoder.make_decoder(layout, torch.float16, None) for layout in (small, large)]
    assert decoders[0] is decoders[1]
