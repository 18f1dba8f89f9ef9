"""The kernels of `int2` to `int8`, `int8-plain` and `fp8`, which differ only in their `Codec`.

dispatch                        the entry points: the choice of an encoder, and the decoder
one_pass, two_pass, blocks      the three encoders
codec                           parameters and shared arithmetic
fields                          loads and stores of packed codes
int_packed, int8_plain, fp8     the codecs
"""
