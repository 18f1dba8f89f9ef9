"""`encode`: one weight, rounded to nearest or fitted to its layer's inputs."""

from typing import Any

import torch

from weightpress.backends import Backend, resolve_backend
from weightpress.calibration.solver.layer import Target, scheme_of, solve
from weightpress.errors import InputError
from weightpress.formats.registry import make_format
from weightpress.ops import encode_as
from weightpress.packed import Packed, require_tensor
from weightpress.planning.pruning import TWO_OF_FOUR, Pruning
from weightpress.specs import FLOATS, Spec


def encode(
    weight: torch.Tensor,
    format: str,
    *,
    hessian: torch.Tensor | None = None,
    backend: Backend = "auto",
    check_finite: bool = True,
    **options: Any,
) -> Packed:
    """Encode a weight [N, K] in a format of `list_formats()`.

    With `hessian`, which is `x.T @ x` for the layer's inputs x [tokens, K], the codes are chosen to
    keep the layer's output close. Quantizers refuse NaN and infinity, which takes one read from the
    device. With `check_finite=False` they skip that read, and store unspecified bytes for such
    weights.
    """
    made = make_format(format, options)
    if hessian is None:
        return encode_as(made, weight, backend, check_finite)
    pruning = Pruning(TWO_OF_FOUR) if made.options.get("prune") else None
    if not (pruning or scheme_of(made)):
        raise InputError(f"{made} stores the weights as they are, so it has no use for a hessian")
    weight = require_tensor(weight, "weight")
    made.check(spec := Spec.of(weight))
    if spec.dtype not in FLOATS or not weight.isfinite().all():
        raise InputError(
            f"a hessian needs a finite bfloat16, float16 or float32 weight, got {spec}"
        )
    hessian = _checked(hessian, weight)
    if not weight.numel():
        return encode_as(made, weight, backend)
    backend = resolve_backend(backend, weight.device)
    target = Target(made, weight.float(), weight.dtype)
    return solve([target], hessian[None], None, pruning, backend)[0].packed


def _checked(hessian: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The hessian in fp32 on the weight's device, scaled to at most 1."""
    hessian, K = require_tensor(hessian, "hessian"), weight.shape[1]
    if hessian.shape != (K, K) or not hessian.is_floating_point():
        raise InputError(f"hessian must be x.T @ x, in floats {[K, K]}, got {Spec.of(hessian)}")
    hessian = hessian.to(weight.device, torch.promote_types(hessian.dtype, torch.float32))
    if not hessian.isfinite().all():
        raise InputError("hessian holds NaN or infinity; compute x.T @ x in float32")
    if K and (largest := hessian.abs().max()):
        hessian = hessian / largest
    if (hessian.diagonal() < 0).any() or ((hessian - hessian.T).abs() > 0.02).any():
        raise InputError(
            "hessian must be x.T @ x: symmetric, with nothing negative on its diagonal"
        )
    return hessian.float()
