"""Writing a large table to a CSV or Parquet file."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import polars as pl

from yoda_stream.errors import InputError

_SUFFIXES = (".csv", ".parquet")
_FORMULA_START = r"^(\s*[=+\-@]|[\t\r\n])"
_SIGNED_NUMBER = r"^[+-]\d+(\.\d+)?$"


def check_table_path(path: Path) -> None:
    """Raise `InputError` if `write_table` cannot write to `path`, before a long run starts."""
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path}: the output file name must end in {' or '.join(_SUFFIXES)}")
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"{path}: the output must be a file in a directory that exists")


def write_table(chunks: Iterable[pl.DataFrame], path: Path) -> int:
    """Write `chunks`, which are at least one, to `path` atomically; return the row count.

    One chunk is in memory at a time. In CSV, text that a spreadsheet would evaluate as a formula
    gets a leading apostrophe.
    """
    row_count = 0
    try:
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as directory:
            parts: list[Path] = []
            for chunk in chunks:
                parts.append(Path(directory, f"{len(parts)}.part"))
                chunk.write_parquet(parts[-1], compression="lz4", statistics=False)
                row_count += len(chunk)
            table = pl.scan_parquet(parts, glob=False, hive_partitioning=False)
            with (temporary_path := Path(directory, "table")).open("wb") as file:
                if path.suffix.lower() == ".csv":
                    escaped = table.with_columns(_escape_formulas(pl.col(pl.String)))
                    escaped.sink_csv(file, quote_style="non_numeric")
                else:
                    table.sink_parquet(file)
            temporary_path.replace(path)
    except OSError as error:
        raise InputError(f"{path}: cannot write the table: {error.strerror or error}") from error
    return row_count


def _escape_formulas(text: pl.Expr) -> pl.Expr:
    is_formula = text.str.contains(_FORMULA_START) & ~text.str.contains(_SIGNED_NUMBER)
    return pl.when(is_formula).then(text.str.replace("^", "'")).otherwise(text)
