"""The kernels of `gptq` and `awq`.

layout            parameters, and where each code is stored
quantize          the two libraries' arithmetic
encode, decode    the kernels and their launchers
"""
