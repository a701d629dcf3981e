"""A numba pipeline that compiles each function once. It is built on numba's private API.

`tests/kernels/test_compiler.py` is its contract.
"""
