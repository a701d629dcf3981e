"""Reading of files with one id per line, as saved by an editor or a spreadsheet."""

import re
from collections.abc import Iterable
from pathlib import Path

from yoda_stream.errors import InputError
from yoda_stream.inputs.files.discovery import open_input_files
from yoda_stream.inputs.records.outcomes import RecordError
from yoda_stream.inputs.records.values import parse_id

_SINGLE_CELL = re.compile(r'(?:=?"(?P<quoted>(?:[^"]|"")*+)"|(?P<unquoted>[^,;\t]*+))[,;\s]*')
_ROUNDED_NUMBER = re.compile(r"\d[.,]\d+E\+\d+")


def read_ids(field_name: str, extra_ids: Iterable[str], path: Path | None) -> set[str]:
    """Return `extra_ids` and the ids in the file or directory `path`, if there is one.

    A misread id would match no visitor, so an ambiguous line raises an `InputError` that names
    `field_name`.
    """
    ids = {parse_id(text, field_name) for text in extra_ids}
    if path is None:
        return ids
    for input_file in open_input_files(path):
        for line_number, line in enumerate(input_file.read_text().split("\n"), 1):
            try:
                if cell := _parse_cell(line.strip()):
                    ids.add(parse_id(cell, field_name))
            except RecordError as error:
                raise InputError(f"{input_file.path}, line {line_number}: {error}") from None
    return ids


def _parse_cell(line: str) -> str:
    """Return the id in `line`. Errors omit the value, because it identifies a visitor."""
    if _ROUNDED_NUMBER.fullmatch(line):
        raise RecordError("a spreadsheet has rounded this id; export that column as text")
    if not (match := _SINGLE_CELL.fullmatch(line)):
        raise RecordError("expected one id; remove other columns, or put the id in double quotes")
    if match["quoted"] is None:
        return match["unquoted"].strip()
    return match["quoted"].replace('""', '"')
