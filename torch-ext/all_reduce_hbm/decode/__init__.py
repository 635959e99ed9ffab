"""The Python side of our C++ decoding kernels."""
