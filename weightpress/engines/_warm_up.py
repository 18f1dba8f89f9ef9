"""Compiles a layer's kernels as it is loaded, so that no request waits for the compiler."""

from collections.abc import Callable

import torch

from weightpress.backends import Backend, resolve_backend


def warm_up(
    forward: Callable[[torch.Tensor], object],
    width: int,
    like: torch.Tensor,
    max_tokens: int,
    backend: Backend,
) -> None:
    """Call `forward` on [M, width] for each bucket of M, with the dtype and device of `like`."""
    if resolve_backend(backend, like.device) != "triton":
        return
    # Random, not zeros: with WEIGHTPRESS_AUTOTUNE=1, candidates are checked on this input.
    generator = torch.Generator(like.device).manual_seed(0)
    x = like.new_empty(max_tokens, width).normal_(generator=generator)
    with torch.no_grad():
        for power in reversed(range((max_tokens - 1).bit_length() + 1)):
            forward(x[: 1 << power])
