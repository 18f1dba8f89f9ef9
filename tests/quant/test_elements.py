"""Every code of every element type."""

import pytest
import torch

from tests.support import assert_same
from weightpress.quant.elements import E2M1, ELEMENTS, FP8, INT, NF4

QUANTIZED = [*INT.values(), E2M1, NF4, FP8]
elements = pytest.mark.parametrize("element", QUANTIZED, ids=lambda element: element.name)


def all_codes(element):
    if element is FP8:
        codes = [code for code in range(256) if code & 0x7F != 0x7F]  # but the NaNs
        return torch.tensor([codes], dtype=torch.uint8).view(element.dtype)
    return torch.tensor([list(element.code_range)], dtype=element.dtype)


@elements
def test_a_value_rounds_to_itself_and_others_saturate(element):
    values = element.to_values(all_codes(element))
    assert (values.min(), values.max()) == (element.min, element.max)
    assert torch.equal(element.to_values(element.to_codes(values.clone())), values)
    far = element.to_codes(torch.tensor([[-1e9, 1e9]]))
    assert element.to_values(far).tolist() == [[element.min, element.max]]


@elements
def test_codes_survive_their_containers_fields(element):
    codes, container = all_codes(element), element.container
    assert ELEMENTS[container.name] is container
    fields = container.to_fields(codes)
    assert int(fields.max()) < 1 << container.bits
    assert_same(container.from_fields(fields), codes)


def test_ties_by_hand():
    assert INT[4].to_codes(torch.tensor([-2.5, -0.5, 0.5, 1.5])).tolist() == [-2, 0, 0, 2]
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, -0.0, -0.25])
    assert E2M1.to_codes(ties).tolist() == [0, 2, 2, 4, 4, 6, 6, 0, 8]
    assert NF4.to_codes(torch.tensor([NF4.levels[8] / 2])).tolist() == [7]
