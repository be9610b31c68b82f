"""Mosaic GPU kernels for an H100 or H200. Callers pass in the loss and the simulator as JAX functions.

`dispatch` decides whether a kernel may be used, and is the only module here that does not import Mosaic GPU.
"""
