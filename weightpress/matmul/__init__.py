"""`linear` and `grouped_linear`: activations times prepared weights.

A call passes from `operator` or `grouped` (autocast, autograd, `torch.compile`) to `dispatch`
(checks and caches), and from there to `reference`, to torch's packed matmuls in `cpu`, or to
`kernels/gemm/`. `jobs` describes a matmul to the tuner.
"""

from weightpress.matmul.grouped import grouped_linear
from weightpress.matmul.operator import linear

__all__ = ["grouped_linear", "linear"]
