"""The solver's kernels give the bits of their references."""

import pytest
import torch

import weightpress as wp
from tests.calibration.support import inputs, output_error
from tests.support import assert_same
from weightpress.calibration.solver.inner_loops import score_scales, solve_block
from weightpress.kernels.calibration import column_solve, scale_search
from weightpress.quant.elements import E2M1, FP8, INT, NF4

CASES = [
    (INT[4], False),
    (INT[3], True),
    (INT[8], False),
    (E2M1, False),
    (NF4, False),
    (FP8, False),
]
each_element = pytest.mark.parametrize(
    ("element", "asymmetric"), CASES, ids=[element.name for element, _ in CASES]
)


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def moved(tensors, device):
    return [None if tensor is None else tensor.to(device) for tensor in tensors]


def search_case(element, asymmetric):
    steps = (draw(3, 2, 3, 37, seed=1).abs() + 1) / element.max
    zeros = draw(*steps.shape, seed=2).round() if asymmetric else None
    return draw(2, 40, 37), draw(2, 40, seed=3).abs(), steps, zeros


def solve_case(element, asymmetric, width, descend):
    steps = (draw(2, width, 11, seed=1).abs() + 1) / element.max * (draw(2, width, 11, seed=4) > -1)
    zeros = draw(*steps.shape, seed=2).round() if asymmetric else None
    previous = draw(*steps.shape, seed=5) if descend else None
    return draw(2, width, 11), draw(2, width, width, seed=3) / 20, steps, zeros, previous


@each_element
def test_scores(element, asymmetric, device):
    case = search_case(element, asymmetric)
    found = score_scales(element, *moved(case, device), 16, "triton")
    assert_same(found.cpu(), score_scales(element, *case, 16, "torch"))


@each_element
@pytest.mark.parametrize(("width", "descend"), [(128, False), (21, True)])
def test_a_block(element, asymmetric, width, descend, device):
    case = solve_case(element, asymmetric, width, descend)
    found = solve_block(element, *moved(case, device), "triton")
    assert_same(found.cpu(), solve_block(element, *case, "torch"))


@pytest.mark.parametrize("element", [INT[4], E2M1, NF4, FP8], ids=lambda element: element.name)
def test_ties_and_their_neighbours_round_as_the_codes_do(element, device):
    levels = element.to_values(element.to_codes(torch.linspace(-1, 1, 9001) ** 5 * element.max))
    levels = levels.unique()
    ties = (levels[1:] + levels[:-1]) / 2
    x = torch.cat([ties, ties.nextafter(ties - 1), ties.nextafter(ties + 1), levels * 2])[
        None, None
    ]
    expected = element.to_values(element.to_codes(x.clone())) + 0.0
    assert_same(element.nearest(x) + 0.0, expected)
    case = moved([x, torch.zeros(1, 1, 1), torch.ones_like(x), None, None], device)
    assert_same(solve_block(element, *case, "triton")[:, :, 0].cpu(), expected)


def test_every_configuration_gives_the_same_bits(device):
    for job in (
        scale_search.job(INT[4], *moved(search_case(INT[4], True), device), 16),
        column_solve.job(INT[4], *moved(solve_case(INT[4], True, 12, False), device)),
    ):
        first, *others = map(job.run, job.candidates())
        for other in others:
            assert_same(other, first)


def test_a_layer_through_the_kernels(device):
    weight, x = draw(8, 160).bfloat16(), inputs(512, 160)
    hessian = x.T @ x
    ours = wp.encode(weight.to(device), "int4", hessian=hessian, backend="triton")
    reference = wp.encode(weight, "int4", hessian=hessian, backend="torch")
    errors = [output_error(wp.decode(p).cpu(), weight, x) for p in (ours, reference)]
    assert errors[0] == pytest.approx(errors[1], rel=0.1)  # a GPU's products round otherwise
    assert errors[0] < 0.8 * output_error(wp.decode(wp.encode(weight, "int4")), weight, x)
