import torch

import weightpress as wp


def inputs(tokens, K, seed=0):
    """Correlated channels of uneven size, as a model's activations are."""
    generator = torch.Generator().manual_seed(0)
    mixing = torch.randn(K, K, generator=generator) * torch.logspace(0, -1.5, K)[:, None]
    sizes = torch.randn(K, generator=generator).mul(0.7).exp()
    return torch.randn(tokens, K, generator=generator.manual_seed(seed + 1)) @ mixing * sizes


def output_error(decoded, weight, x):
    exact = x.double() @ weight.double().T
    return float((x.double() @ decoded.double().T - exact).norm() / exact.norm())


def token_rows(count=12, length=32):
    return torch.randint(
        3, 20, (count, length), generator=torch.Generator().manual_seed(0)
    ).tolist()


def small_calibration(**settings):
    return wp.Calibration(token_rows(), samples=10, length=32, **settings)
