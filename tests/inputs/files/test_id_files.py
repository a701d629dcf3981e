"""The id files of `forget`."""

import pytest

from yoda_stream.errors import InputError
from yoda_stream.inputs.files.id_files import read_ids


@pytest.mark.parametrize(
    "text",
    [
        "007\nCAFÉ 1\n",
        "\ufeff007\r\n\r\nCAFÉ 1",
        "007\rCAFÉ 1\r",
        " 007 \nCAFÉ 1\t\n",
        '="007"\n"CAFÉ 1"\n',
        "007,,\n,,\nCAFÉ 1 ,,\n",
    ],
)
def test_id_file_variant_matches_clean_file(text, save):
    assert read_ids("user id", ["u9"], save(text)) == {"u9", "007", "CAFÉ 1"}


def test_quoted_id_is_preserved(save):
    assert read_ids("user id", [], save('" a,""b"" "\n')) == {' a,"b" '}


@pytest.mark.parametrize(
    ("line", "cause"),
    [("u1,2025-03-04", "expected one id"), ("1.23457E+17", "rounded"), ("u" * 257, "1 to 256")],
)
def test_ambiguous_id_line_is_rejected(line, cause, save):
    with pytest.raises(InputError, match=f"line 2: .*{cause}"):
        read_ids("user id", [], save(f"u9\n{line}\n"))
