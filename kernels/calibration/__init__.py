"""The solver's two inner loops: scoring candidate scales, and rounding column by column.

Both take weights transposed, as fp32 [experts, K, N], so that a column is contiguous.
"""
