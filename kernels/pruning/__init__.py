"""The kernels of `weightpress.prune`.

block_norm      the launcher, which chains the three steps below
scores          1. each block's mean norm
radix_select    2. which blocks have the lowest scores
masks           3. which elements of those blocks are the smallest
keys            the integers that steps 2 and 3 compare
"""
