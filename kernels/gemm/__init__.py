"""The fused dequantize-and-matmul `y = x @ W.T + bias`, for x [M, K] and a packed W [N, K].

    layout        what identifies a compute layout, and its tensors
    repack        kernels that build a compute layout when a weight is loaded
    launcher      the host side: allocates and launches
    configs       the default configuration and the search space
    kernel        the matmul's main loop
    gemv          another main loop, for up to 8 tokens
    epilogue      scales whole rows, adds the bias, and stores
    tile_loads    loads the codes of a tile, for each storage (plain, 2:4, bitmask, lossless)
    bit_planes    loads and converts integers that fill no nibble or byte
    dequantize    converts codes to floats or bytes, for each element type
    tile_params   loads scales, zero points and offsets
    tile_decoder  picks from those, and applies scales and zero points
    activations   copies or quantizes x before the matmul
    outliers      adds the outliers of `lossless`
    split_k       reduces the partial sums, in memory from `workspace`

The grid
--------
Only the left operand of the tensor cores can come from registers, and W is dequantized into
registers. So a program computes a tile of y.T = W @ x.T, with the tokens on the side that may be
as narrow as 16. K is cut into *K tiles* of 128 columns, and SPLITS programs share them (split-K).

                W [N, K]                    x.T [K, M]            y.T [N, M]
          split 0       split 1                 TOKENS                TOKENS
        +------+------+------+------+        +--+----+--+          +--+----+--+
        |      |      |      |      |        |  |0000|  |          |  |    |  |
        +------+------+------+------+        |  |0000|  |          +--+----+--+
   ROWS |000000|000000|111111|111111|    @   |  |1111|  |   = ROWS |  |0+1 |  |
        +------+------+------+------+        |  |1111|  |          +--+----+--+
        |      |      |      |      |        +--+----+--+          |  |    |  |
        +------+------+------+------+                              +--+----+--+
         K tile

    program id = (pid_n * tiles along M + pid_m) * SPLITS + split

The block
---------
W is stored in *blocks* of 16 rows (a *row block*) by one K tile, in the order [row block, K tile].
A program reads ROWS / 16 blocks for each K tile, and one warp decodes each block. Lane 4 g + t
owns rows g and g + 8, which the axis `half` numbers. Here is the lane that owns each weight:

                  j = 0: columns 0 to 31                                j = 1, 2, 3
                  p = 0                     p = 1        p = 2, 3
      column      0  1  2  3  4  5  6  7    8  9 .. 15   16 .. 31       32 .. 127
      t           0  0  1  1  2  2  3  3    0  0 ..  3
      h           0  1  0  1  0  1  0  1    0  1 ..  1
               +--------------------------+------------+-----------+  +-------------+
      row 0    |  0  0  1  1  2  2  3  3  | 0  0 ..  3 |           |  |             |
      row 1    |  4  4  5  5  6  6  7  7  | 4  4 ..  7 | the same  |  | the same    |  half 0
       ...     |                          |            |           |  |             |
      row 7    | 28 28 29 29 30 30 31 31  |28 28 .. 31 |           |  |             |
               +--------------------------+------------+-----------+  +-------------+
      row 8    |  0  0  1  1  2  2  3  3  | 0  0 ..  3 | the same  |  | the same    |  half 1
       ...
                  column = 32 j + 8 p + 2 t + h,  row = 8 half + g

A *vector* is the 8 weights (p, h) that a lane owns for one row and one j. Its two weights with one
p are a *pair*. Loaders return tensors of 32-bit words, of shape [lanes, j, half].

From memory to the tensor cores
-------------------------------
With 4-bit codes a vector is one word, and a block is int32 [half, lane, j], so a lane fetches a
row's four vectors with one 16-byte load. For int4, a shift by 4 p and the mask 0x000F000F leave
pair p in the two halves of a register. These are the columns in word j = 0 of lane 0:

      nibble      7   6   5   4 |  3   2   1   0
      column     25  17   9   1 | 24  16   8   0

Wider codes are split into byte *planes*, lowest first, and each plane into two words or *quads*.
Weight (p, h) is byte 2 (p % 2) + h of quad p // 2, and a block is [plane, quad, half, lane, j].

An `mma` or `wgmma` of 16-bit floats takes 16 columns. It wants four registers from each lane, and
they are the lane's pairs, so no weight passes through another thread. With p = 0 or 2:

                    columns 2 t, 2 t + 1      columns 2 t + 8, 2 t + 9
      row g         pair p of half 0          pair p + 1 of half 0
      row g + 8     pair p of half 1          pair p + 1 of half 1

The accumulator has the same pattern: the lane holds rows g and g + 8, for tokens 8 i + 2 t + h.
The 8-bit tensor cores want four adjacent columns in each register. The weights stay where they are,
and `activations` permutes the columns of x to match.
"""
