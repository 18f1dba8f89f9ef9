"""The compute layout of the fused matmul, made and read in torch."""
