"""The kernels of `weightpress.prune`."""
