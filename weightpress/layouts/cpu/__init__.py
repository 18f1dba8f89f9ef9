"""The compute layouts of torch's own packed matmuls on an x86 CPU. Start reading at `repacking`.

They hold symmetric integers with bf16 scales, in two tensors:

    codes    int8 [N, K] for `_weight_int8pack_mm`, which takes one scale for each row. Any other
             weight is uint8 [rows, bytes], as `nibbles` has it for `_weight_int4pack_mm_for_cpu`
    scales   the bits of bf16 as int16 [groups, rows, 1]

The shapes are those that the matmuls take, because each view costs microseconds on every call.
"""
