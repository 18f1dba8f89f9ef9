"""The kernels of Paddle's weight-only formats.

layout                    parameters, and where each code is stored
quantize                  Paddle's four ways to round
encode, decode, repack    the kernels and their launchers
"""
