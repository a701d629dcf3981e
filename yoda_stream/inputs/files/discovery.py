"""Discovery, decompression and container detection of the files of an input."""

import contextlib
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import polars as pl

from yoda_stream.errors import InputError
from yoda_stream.inputs.files import blocks
from yoda_stream.settings.inputs import InputSettings

FileKind = Literal["parquet", "json", "xml", "csv"]
_IGNORED_SUFFIXES = {".md", ".crc", ".toml"}
PROBE_BYTES = 64 * 1024
"""How much of a file's start is examined to detect its container."""
_ARRAY_PROBE_BYTES = 100
_JSON_PROBE_BYTES = 4096
EVENT_BLOCK_BYTES = 8 << 20
_PARQUET_SLICE_ROWS = 500_000
_SORT_KEY_DIGITS = 20
_HEAD_ROWS = 1000
_HEAD_BYTES = 256 * 1024
_JSON_START = re.compile(rb'\s*\[?\s*\{|\s*\[\s*\]\s*$|(?:.*\n){1,5}\s*\{\s*"')


@dataclass(frozen=True)
class FileOptions:
    """The settings that apply to a file before its rows are parsed."""

    encoding: str = "utf-8"
    column_names: tuple[str, ...] = ()
    """The columns of a table that has no header."""
    columns_setting: str = "inputs.columns"
    """The name of the setting of `column_names`, for messages."""
    block_bytes: int | None = None
    """How much of a file is in memory at a time; `None` for all of it."""

    @classmethod
    def for_events(cls, settings: InputSettings) -> FileOptions:
        """Return the options of event files in `settings`."""
        return cls(settings.encoding, settings.columns, block_bytes=EVENT_BLOCK_BYTES)

    @classmethod
    def for_catalog(cls, settings: InputSettings) -> FileOptions:
        """Return the options of catalog files in `settings`."""
        encoding = settings.catalog_encoding or settings.encoding
        return cls(encoding, settings.catalog_columns, "inputs.catalog_columns")


_DEFAULT_OPTIONS = FileOptions()


@dataclass(frozen=True)
class InputFile:
    """One file of an input, decompressed."""

    path: Path
    data: bytes
    """Its first block, which is all of it unless `options` has `block_bytes`."""
    location_prefix: str = ""
    """Names the file in messages if the input is a directory."""
    options: FileOptions = _DEFAULT_OPTIONS
    later_blocks: Iterable[bytes] = ()
    """What follows `data`. It can be read once."""
    line_offset: int = 0
    """The number of lines before `data`, if that is a later part of the file."""

    @property
    def kind(self) -> FileKind:
        """The container format, detected from the content."""
        head = self.data[:PROBE_BYTES]
        if head.startswith(blocks.PARQUET_MAGIC):
            return "parquet"
        if _JSON_START.match(head):
            return "json"
        return "xml" if head.lstrip().startswith(b"<") else "csv"

    def iterate_blocks(self) -> Iterator[bytes]:
        """Yield `data` and `later_blocks`."""
        return itertools.chain([self.data], self.later_blocks)

    def read_head(self) -> InputFile:
        """Return enough of the start of the file for format detection."""
        if self.kind == "parquet":
            with self._report_parquet_errors():
                self._scan_parquet().head(_HEAD_ROWS).collect().write_parquet(
                    buffer := io.BytesIO()
                )
            return InputFile(self.path, buffer.getvalue())
        data = self.data
        if self.data[:_ARRAY_PROBE_BYTES].lstrip().startswith(b"["):
            elements, _ = blocks.split_leading_elements(data) if self.later_blocks else ([], 0)
            data = b"[%s]" % b",".join(elements) if elements else data
        elif self.kind != "xml":
            last_stop = data.rfind(b"\n") + 1 if self.later_blocks else 0
            data = data[: data.find(b"\n", _HEAD_BYTES) + 1 or last_stop or None]
        return replace(self, data=data, later_blocks=())

    def read_text(self) -> str:
        """Decode `data` as UTF-8, or raise an `InputError` that names the invalid line."""
        with blocks.report_decode_errors(self.path, "utf-8", self.line_offset):
            return self.data.decode()

    def read_parquet(self) -> pl.DataFrame:
        """Decode the file as Parquet, with NaN as null and categorical columns as strings."""
        with self._report_parquet_errors():
            return self._scan_parquet().collect()

    def open_parquet(self) -> tuple[list[str], int, Callable[[list[int]], Iterator[pl.DataFrame]]]:
        """Return the column names, the row count, and a function that reads slices of rows.

        The function takes the indexes of the columns to read. Values are as in `read_parquet`.
        """
        with self._report_parquet_errors():
            table = self._scan_parquet()
            names = table.collect_schema().names()
            row_count = table.select(pl.len()).collect().item()

        def read_slices(column_indexes: list[int]) -> Iterator[pl.DataFrame]:
            columns = table.select(pl.nth(column_indexes))
            for start in range(0, max(row_count, 1), _PARQUET_SLICE_ROWS):
                with self._report_parquet_errors():
                    rows = columns.slice(start, _PARQUET_SLICE_ROWS).collect()
                yield rows

        return names, row_count, read_slices

    def read_json_records(self) -> tuple[str, Iterator[bytes]]:
        """Return the label of a record in messages, and the lines or top-level array elements."""
        start = self.data[:_JSON_PROBE_BYTES].lstrip()
        first_line, line_break, _ = start.partition(b"\n")
        first_line = first_line.rstrip()
        if start.startswith(b"["):
            if not first_line.endswith(b"]") or (self.later_blocks and not line_break):
                return "record", self._read_json_array()
            with contextlib.suppress(ValueError, RecursionError):  # Else each line is a record.
                return "record", iter(list(blocks.split_json_array([self.data])))
        if first_line == b"{":
            return "record", blocks.split_pretty_objects(self.iterate_blocks())
        return "line", blocks.split_lines(self.iterate_blocks())

    def _read_json_array(self) -> Iterator[bytes]:
        try:
            yield from blocks.split_json_array(self.iterate_blocks())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.path}: not a valid JSON array: {error}") from None

    def _scan_parquet(self) -> pl.LazyFrame:
        if self.later_blocks and _is_plain_parquet(self.path):
            table = pl.scan_parquet(self.path.absolute(), glob=False, hive_partitioning=False)
        else:
            table = pl.scan_parquet(b"".join(self.iterate_blocks()))
        return table.with_columns(
            pl.selectors.float().fill_nan(None),
            (pl.selectors.categorical() | pl.selectors.enum()).cast(pl.String),
        )

    @contextlib.contextmanager
    def _report_parquet_errors(self) -> Iterator[None]:
        try:
            yield
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{self.path}: not a complete Parquet file: {cause}") from None


def open_input_files(path: Path, options: FileOptions = _DEFAULT_OPTIONS) -> Iterator[InputFile]:
    """Yield the file `path`, or the data files under that directory in natural sort order.

    Text in the encoding of `options` is converted to UTF-8.
    """
    if not path.is_dir():
        yield _open_file(path, "", options)
        return
    names = [entry.relative_to(path) for entry in path.rglob("*") if entry.is_file()]
    names = [
        name
        for name in names
        if name.suffix not in _IGNORED_SUFFIXES
        and not any(component[0] in "._~" for component in name.parts)
    ]
    if not names:
        raise InputError(f"{path}: the directory holds no data files")
    for name in sorted(names, key=_build_natural_sort_key):
        yield _open_file(path / name, f"{name}, ", options)


def _open_file(path: Path, location_prefix: str, options: FileOptions) -> InputFile:
    file_blocks = blocks.read_blocks(path, options.encoding, options.block_bytes)
    first = next(file_blocks)
    second = next(file_blocks, None)
    later_blocks = () if second is None else itertools.chain([second], file_blocks)
    return InputFile(path, first, location_prefix, options, later_blocks)


def _is_plain_parquet(path: Path) -> bool:
    """Return whether `path` allows random access, unlike a pipe or a gzip file."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(blocks.PARQUET_MAGIC)) == blocks.PARQUET_MAGIC


def _build_natural_sort_key(path: Path) -> str:
    return re.sub(r"\d+", lambda match: match[0].zfill(_SORT_KEY_DIGITS), str(path))
