"""List ids: `PLACEMENT.TOKEN`, or `PLACEMENT.EXPERIMENT.ARM.TOKEN` within an experiment.

An id says all that attribution needs, so nothing is stored for a list. The token is 16 hexadecimal
digits that depend only on the session and the list's `seq`, so a repeated delivery has the same id.
"""

import numpy as np
import polars as pl

from yoda_stream.kernels.array_types import UInt8Array
from yoda_stream.kernels.intrinsics import to_int64
from yoda_stream.kernels.jit import inline
from yoda_stream.kernels.murmur3 import hash_json_string, mix_word

TOKEN_BYTES = 16
_WORD_DIGITS = 8
_WORD_MASK = 0xFFFFFFFF
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_NAME = "[A-Za-z0-9_-]{1,64}"
_PATTERN = (
    rf"^(?<placement>{_NAME})\.(?:(?<experiment>{_NAME})\.(?<arm>{_NAME})\.)?"
    rf"[0-9a-f]{{{TOKEN_BYTES}}}$"
)


def format_list_prefix(placement: str, experiment: str | None, arm: str | None) -> str:
    """Return the text before the token, for a list of `placement` in `arm` of `experiment`.

    Outside an experiment, both are `None`.
    """
    return f"{placement}.{experiment}.{arm}." if experiment else f"{placement}."


def decode_list_ids(list_ids: pl.Expr) -> pl.Expr:
    """Return a struct of the `placement`, `experiment` and `arm` in each of `list_ids`.

    All three are null for an id of another form, such as a shop's own.
    """
    return list_ids.str.extract_groups(_PATTERN)


@inline
def write_list_token(
    out: UInt8Array, offset: int, id_text: UInt8Array, id_offset: int, seq: int
) -> int:
    """Write `TOKEN_BYTES` at `offset` of `out`, and return the offset after them.

    They identify list `seq` of the session whose id is the JSON line of `id_text` at `id_offset`.
    """
    high = hash_json_string(id_text, id_offset, seq >> 32 & _WORD_MASK)
    low = mix_word((high ^ seq) & _WORD_MASK)
    token = to_int64(mix_word(high ^ low)) << 4 * _WORD_DIGITS | low
    for digit in range(TOKEN_BYTES - 1, -1, -1):
        out[offset + digit] = _HEX_DIGITS[token & 0xF]
        token >>= 4
    return offset + TOKEN_BYTES
