"""The compute layout of the fused matmul, built and read back in torch.

`kernels/gemm/__init__.py` draws the block and its lanes, and defines the terms and the axis letters
used here. `kernels/gemm/layout.py` lists a layout's tensors. Start reading at `repacking`.
"""
