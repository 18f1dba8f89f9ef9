"""The encode and decode kernels: one module, or one small package, for each format.

A format's `encoder` and `decoder` return a `Job`, which the tuner can run under any configuration
of its search space. Every configuration gives the bytes of the torch reference in `formats/`.

Three modules serve several formats: `vectors` divides a weight among programs and threads,
`extremes` finds the range of a group, and `two_four` selects and expands 2:4 groups.
"""

from collections.abc import Callable

from weightpress.specs import Tensors

# Returns a format's stored tensors for an encoder to fill. A job calls it each time it runs.
Allocator = Callable[[], Tensors]
