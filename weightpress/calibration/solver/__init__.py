"""Finds the weight Q of a format that makes `tr((W - Q) H (W - Q)ᵀ)` small, where H = XᵀX.

That is the squared error of the layer's output for the inputs X. `layer.solve` is the way in.
Everything here takes a batch of experts, each with its own H; a plain layer is a batch of one.
"""
