"""The kernels of `gptq` and `awq`."""
