"""Binary search for kernels that must not allocate."""

from yoda_stream.kernels.array_types import Array
from yoda_stream.kernels.jit import inline


@inline
def find_lower_bound(sorted_values: Array, value: float) -> int:
    """Return the index of the first of `sorted_values` that is at least `value`, or their count."""
    low = 0
    high = len(sorted_values)
    while low < high:
        middle = (low + high) // 2
        if sorted_values[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low
