"""Assigns visitors to the arms of an experiment by a hash, with no state.

A shop can compute the same: with 32-bit MurmurHash3 (x86) over UTF-8,
`murmur3(experiment, seed=murmur3(visitor_id, seed=0)) / 2**32` is a fraction, and the arm is the
first whose cumulative share of the weights exceeds it.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from yoda_stream.kernels.array_types import Float64Array, Int64Array, UInt8Array
from yoda_stream.kernels.direct_call import create_direct_call
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.json_lines import encode_lines, find_line_end
from yoda_stream.kernels.murmur3 import hash_json_string

_HASH_RANGE = 2**32


class Assignment(NamedTuple):
    """One experiment's split of the visitors. Kernels take it as an argument."""

    name_line: UInt8Array
    """The experiment's name as a line of JSON."""
    thresholds: Float64Array
    """float64[arms]: the exclusive upper bound of each arm's hashes."""

    @classmethod
    def from_weights(cls, name: str, weights: Sequence[float]) -> Self:
        """Return the split of the experiment `name`, whose arms have `weights`."""
        totals = np.cumsum(weights, dtype=np.float64)
        return cls(encode_lines([name]), totals / totals[-1] * _HASH_RANGE)


@inline
def hash_visitor(text: UInt8Array, offset: int) -> int:
    """Return the 32-bit hash of the visitor id that is the JSON line of `text` at `offset`.

    It is the same in every experiment, so a session can keep it.
    """
    return hash_json_string(text, offset, 0)


@inline
def select_arm(assignment: Assignment, visitor_hash: int) -> int:
    """Return the index of the arm in `assignment` for a `visitor_hash` from `hash_visitor`."""
    point = hash_json_string(assignment.name_line, 0, visitor_hash)
    arm = 0
    while point >= assignment.thresholds[arm]:
        arm += 1
    return arm


def assign_arms(assignment: Assignment, visitor_ids: Sequence[str]) -> Int64Array:
    """Return the index (int64[n]) of the arm in `assignment` for each of `visitor_ids`."""
    arms = np.empty(len(visitor_ids), np.int64)
    _assign_lines(assignment, encode_lines(visitor_ids), arms)
    return arms


def assign_arm(assignment: Assignment, visitor_id: str) -> int:
    """Return the index of the arm in `assignment` for `visitor_id`."""
    return _assign_line_directly(*assignment, encode_lines((visitor_id,)))


@lean_kernel
def _assign_line(name_line: UInt8Array, thresholds: Float64Array, text: UInt8Array) -> int:
    return select_arm(Assignment(name_line, thresholds), hash_visitor(text, 0))


_assign_line_directly = create_direct_call(_assign_line)


@lean_kernel
def _assign_lines(assignment: Assignment, text: UInt8Array, arms: Int64Array) -> None:
    offset = 0
    for visitor in range(len(arms)):
        arms[visitor] = select_arm(assignment, hash_visitor(text, offset))
        offset = find_line_end(text, offset)
