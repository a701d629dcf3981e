"""Fagin's A0 (1996): the top N objects under a monotone rule, from one sorted list per grade."""

import numpy as np

from yoda_stream.kernels.array_types import Array, Int32Array
from yoda_stream.kernels.jit import lean_kernel

# Rules that combine an object's grades.
PRODUCT = 0
MAXIMUM = 1


@lean_kernel
def run_a0(
    orders: Array,
    grades: Array,
    object_count: int,
    limit: int,
    rule: int,
    seen_counts: Array,
    candidates: Int32Array,
    combined_grades: Array,
) -> int:
    """Grade a set of objects that contains the top `limit`, and return its size.

    Args:
        orders: integer [list count, >= object_count], each list's objects by descending grade.
        grades: [list count, >= object_count], each object's non-negative grade in each list.
        object_count: the length of every list.
        limit: the number of top objects that the set must contain.
        rule: PRODUCT or MAXIMUM.
        seen_counts: integer [object_count] scratch, all 0 before and after the call.
        candidates: [object_count], receives the set.
        combined_grades: float [object_count], receives the grade of each of `candidates`.
    """
    list_count = len(orders)
    candidate_count = 0
    complete_count = 0
    # Sorted access, until `limit` objects have been seen in every list.
    for depth in range(object_count):
        for list_index in range(list_count):
            candidate = orders[list_index, depth]
            if seen_counts[candidate] == 0:
                candidates[candidate_count] = candidate
                candidate_count += 1
            seen_counts[candidate] += 1
            complete_count += seen_counts[candidate] == list_count  # Branch-free.
        # Under MAXIMUM, the first `limit` entries of each list contain the result.
        if (depth + 1 if rule == MAXIMUM else complete_count) >= limit:
            break
    # Random access, for the remaining grades of the candidates.
    for index in range(candidate_count):
        candidate = candidates[index]
        combined = np.float32(grades[0, candidate])
        for list_index in range(1, list_count):
            grade = np.float32(grades[list_index, candidate])
            combined = max(combined, grade) if rule == MAXIMUM else combined * grade
        combined_grades[index] = combined
        seen_counts[candidate] = 0
    return candidate_count
