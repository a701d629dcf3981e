"""List ids as the engine writes them."""

import numpy as np

from yoda_stream.domain.list_ids import TOKEN_BYTES, write_list_token
from yoda_stream.kernels.jit import lean_kernel
from yoda_stream.kernels.json_lines import encode_lines


@lean_kernel
def _fill_token(token, id_text, seq):
    write_list_token(token, 0, id_text, 0, seq)


def encode_list_id(prefix, session_id, seq):
    """Return the id, with `prefix`, of the list `seq` of `session_id`."""
    token = np.empty(TOKEN_BYTES, np.uint8)
    _fill_token(token, encode_lines([session_id]), seq)
    return prefix + token.tobytes().decode()
