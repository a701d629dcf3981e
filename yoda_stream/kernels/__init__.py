"""Building blocks for numba kernels: compilation, SIMD, memory and small data structures."""
