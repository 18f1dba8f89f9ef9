"""The kernels of llama.cpp's block formats, which `quant/gguf_blocks.py` describes.

layout   a block type as a constexpr
decode   one thread for each vector of 8 weights
encode   loads a tile of blocks, has `direct` or `search` quantize it, and packs the fields
"""
