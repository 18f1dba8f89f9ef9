"""The kernels of `int2` to `int8`, `int8-plain` and `fp8`, which differ only in their codec."""
