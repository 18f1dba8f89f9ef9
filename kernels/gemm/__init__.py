"""The fused dequantize-and-matmul kernel, its launcher, and the repacking that feeds it."""
