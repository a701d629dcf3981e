"""Tolerant reading of CSV and TSV, including the irregularities of spreadsheet exports."""

import _csv
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import polars as pl

from yoda_stream.errors import InputError
from yoda_stream.inputs.files.blocks import align_to_lines
from yoda_stream.inputs.files.discovery import InputFile
from yoda_stream.inputs.records.field_paths import ColumnAliases
from yoda_stream.inputs.records.outcomes import Rejection, Skip, format_value
from yoda_stream.inputs.records.values import parse_number_variants
from yoda_stream.inputs.report import InputReport
from yoda_stream.limits import MAX_MESSAGE_BYTES

Row = tuple[int, list[str | None]]
"""A line number and the cells that start on that line."""
ROW_NUMBER = "\0row"
"""The column of line or row numbers. The NUL prefix avoids a collision with a header."""
_SEPARATORS = ",;\t|"
_HEADER_SEARCH_LINES = 50
_MIN_TABLE_COLUMNS = 2
"""Among equal header candidates, this many cells outrank a title line."""
_NULL_TOKENS = frozenset({"", "NULL", "null", "NaN", "nan", "\\N", "N/A", "n/a", "#N/A"})
CHUNK_ROWS = 100_000
_WHITESPACE = b" \t\v\f"
_SUMMARY_LABELS = {
    case(word)
    for word in ("total", "totals", "total:", "subtotal", "grand total", "sum")
    for case in (str.lower, str.upper, str.title, str.capitalize)
}
_TEXT_FORMULA = re.compile(r'="[^"]*"')
"""The formula `="007"` makes a spreadsheet keep leading zeros."""
_BARE_CR = re.compile(rb"\r(?!\n)")
"""Ends a line for the `csv` module, but not for polars."""
_DATA_CELL = re.compile(r"\d{4}-\d\d-\d\d.*|\d+(?:\.\d+)?")
_COMMENT = re.compile(r"\s|^\W+$")

csv.field_size_limit(max(csv.field_size_limit(), MAX_MESSAGE_BYTES))


@dataclass(frozen=True)
class CsvFile:
    """A delimited text file whose separator and header `open_csv` has detected."""

    input_file: InputFile
    separator: str
    header_line: int
    """The 1-based line number of the header, or 0 if the settings name the columns."""
    header: list[str]
    column_names: list[str]
    """The header with aliases resolved. A blank or duplicate name is NUL plus its index."""
    unfinished_lines: list[str] | None = field(default=None, compare=False)
    """If more of the file follows, this receives the last record, should a quote leave it open."""

    @property
    def lacks_header(self) -> bool:
        """Whether the line taken for the header has a number or a date, as data does."""
        return any(map(_DATA_CELL.fullmatch, self.header))

    def read_rows(self, report: InputReport) -> Iterator[Row]:
        """Yield the data rows. Skipped and malformed rows, but not empty ones, go to `report`."""
        return self._clean_rows(self._split_rows(report), report)

    def read_frames(self, report: InputReport, selected_names: list[str]) -> Iterator[pl.DataFrame]:
        """Yield `read_frame` of `report` and `selected_names` for each block of the file."""
        header_line = self.header_line
        line_offset = 0
        unfinished = b""
        for lines, is_last in align_to_lines(self.input_file.iterate_blocks()):
            data = unfinished + lines
            unfinished_lines: list[str] = []
            yield replace(
                self,
                input_file=replace(self.input_file, data=data, line_offset=line_offset),
                header_line=header_line,
                unfinished_lines=None if is_last else unfinished_lines,
            ).read_frame(report, selected_names)
            if not is_last:
                unfinished = "".join(unfinished_lines).encode()
                bare_cr_count = data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0
                line_offset += data.count(b"\n") + bare_cr_count - len(unfinished_lines)
                header_line = 0

    def reject_table(self, report: InputReport, reason: str) -> None:
        """Reject all rows in `report`, because the header lacks a column as `reason` says."""
        row_count = -self.header_line
        for lines, _ in align_to_lines(self.input_file.iterate_blocks()):
            row_count += _count_lines(lines)
        location = f"the header on line {self.header_line}"
        if not self.header_line:
            location = self.input_file.options.columns_setting
        elif self.lacks_header:
            setting = self.input_file.options.columns_setting
            reason = f"the file has no header; name its columns in {setting}"
            location = f"line {self.header_line}"
            row_count += 1
        rejection = Rejection(reason, format_value(", ".join(filter(None, self.header))))
        report.add_outcome(self.input_file.location_prefix + location, rejection, max(row_count, 1))

    def _clean_rows(
        self, raw_rows: Iterable[tuple[int, Sequence[str]]], report: InputReport
    ) -> Iterator[Row]:
        width = len(self.column_names)
        has_formulas = b"=" in self.input_file.data
        for line_number, cells in raw_rows:
            row = [None if cell in _NULL_TOKENS else cell for cell in map(str.strip, cells)]
            if has_formulas:
                row = [
                    cell[2:-1] or None if cell and _TEXT_FORMULA.fullmatch(cell) else cell
                    for cell in row
                ]
            if not any(row):
                continue
            first_cell = row[0] or ""
            if first_cell == self.header[0] and [cell or "" for cell in row] == self.header:
                report.add_outcome("", Skip("repeated header"))
            elif first_cell in _SUMMARY_LABELS and all(
                parse_number_variants(cell or "0") for cell in row[1:]
            ):
                report.add_outcome("", Skip("row of totals"))
            elif width > 1 and not any(row[1:]) and _COMMENT.search(first_cell):
                report.add_outcome("", Skip("note between or below the rows"))
            elif any(row[width:]):
                reason = f"the row has more than the header's {width} cells; quote those that hold"
                self._reject_row(report, line_number, f"{reason} {format_value(self.separator)}")
            else:
                if len(row) != width:
                    row = (row + [None] * width)[:width]
                yield line_number, row

    def read_frame(self, report: InputReport, selected_names: list[str]) -> pl.DataFrame:
        """Return `ROW_NUMBER` and the columns `selected_names` of `read_rows(report)` as a frame.

        polars parses the rows for which it is certain to give the same result.
        """
        frame = self._split_with_polars(selected_names)
        if frame is None:
            return self._build_frame(self.read_rows(report), selected_names)
        is_irregular = frame.select(self._build_irregular_mask(selected_names)).to_series()
        if not is_irregular.any():
            return self._replace_null_tokens(frame, selected_names)
        irregular_rows = frame.filter(is_irregular).fill_null("").iter_rows()
        cleaned = self._build_frame(
            self._clean_rows(((row[-1], row[:-1]) for row in irregular_rows), report),
            selected_names,
        )
        return pl.concat(
            [self._replace_null_tokens(frame.filter(~is_irregular), selected_names), cleaned]
        ).sort(ROW_NUMBER)

    def _build_frame(self, rows: Iterator[Row], selected_names: list[str]) -> pl.DataFrame:
        schema = dict.fromkeys(self.column_names, pl.String)
        frames = [
            pl.DataFrame(schema={ROW_NUMBER: pl.Int64, **schema}).select(
                ROW_NUMBER, *map(select_column, selected_names)
            )
        ]
        for chunk in itertools.batched(rows, CHUNK_ROWS, strict=False):
            line_numbers, cells = zip(*chunk, strict=True)
            frame = pl.DataFrame(cells, schema, orient="row")
            frames.append(
                frame.select(
                    pl.Series(ROW_NUMBER, line_numbers), *map(select_column, selected_names)
                )
            )
        return pl.concat(frames)

    def _split_with_polars(self, selected_names: list[str]) -> pl.DataFrame | None:
        """Return the cells and `ROW_NUMBER`, or None if polars might differ from `_split_rows`."""
        data = self.input_file.data
        if b"\r" in data and _BARE_CR.search(data):
            return None
        try:
            frame = pl.read_csv(
                data,
                has_header=False,
                separator=self.separator,
                skip_lines=self.header_line,
                schema=dict.fromkeys(self.column_names, pl.String),
            )
        except pl.exceptions.PolarsError:
            return None
        if frame.height != _count_lines(data) - self.header_line or self._may_end_in_quotes():
            return None
        # Searching the whole file is much faster than searching each cell, and usually suffices.
        checks = []
        if b'"' in data:
            checks += [
                select_column(name).str.contains('"', literal=True).any() for name in selected_names
            ]
        if b' "' in data:
            # In any column, only `_split_rows` treats a quote after spaces as an opening quote.
            checks.append(pl.all().str.contains('^ +"').any())
        if checks and frame.select(pl.any_horizontal(checks)).item():
            return None
        first_line = self.input_file.line_offset + self.header_line + 1
        line_numbers = pl.int_range(pl.len(), dtype=pl.Int64) + first_line
        return frame.with_columns(line_numbers.alias(ROW_NUMBER))

    def _may_end_in_quotes(self) -> bool:
        """Return whether the last line could start a record that the next block continues."""
        if self.unfinished_lines is None:
            return False
        data = self.input_file.data
        last_line = data[data.rfind(b"\n", 0, -1) + 1 :].decode(errors="replace")
        try:
            list(self._create_reader([last_line]))
        except csv.Error:
            return True
        return False

    def _create_reader(self, lines: Iterable[str]) -> _csv.Reader:
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)

    def _build_irregular_mask(self, selected_names: list[str]) -> pl.Expr:
        """Return a mask of the rows that `_clean_rows` might drop or trim."""
        data = self.input_file.data
        first_name, *other_names = self.column_names
        # A comment or an empty row has nothing after its first cell.
        empty_checks = [
            _is_empty(select_column(name)) for name in other_names if name in selected_names
        ][:2]
        conditions = [
            select_column(first_name).is_in([self.header[0], *_SUMMARY_LABELS]),
            pl.all_horizontal(empty_checks or True),
        ]
        whitespace = (byte for byte in _WHITESPACE if chr(byte) != self.separator or b'"' in data)
        if not data.isascii() or any(byte in data for byte in whitespace):
            for cells in map(select_column, selected_names):
                conditions.append(cells.str.strip_chars().str.len_bytes() != cells.str.len_bytes())
        return pl.any_horizontal(conditions).fill_null(False)

    def _replace_null_tokens(self, frame: pl.DataFrame, selected_names: list[str]) -> pl.DataFrame:
        frame = frame.select(ROW_NUMBER, *map(select_column, selected_names))
        has_null_tokens = frame.select(
            select_column(name).is_in(list(_NULL_TOKENS)).any() for name in selected_names
        ).row(0)
        return frame.with_columns(
            pl.when(~_is_empty(select_column(name))).then(select_column(name))
            for name in itertools.compress(selected_names, has_null_tokens)
        )

    def _split_rows(self, report: InputReport) -> Iterator[tuple[int, list[str]]]:
        lines = io.StringIO(self.input_file.read_text(), newline="").readlines()
        line_offset = self.input_file.line_offset
        n_consumed = self.header_line
        while n_consumed < len(lines):
            start = n_consumed
            remaining_lines = map(lines.__getitem__, range(start, len(lines)))
            reader = self._create_reader(remaining_lines)
            try:
                for cells in reader:
                    if start + reader.line_num > n_consumed + 1:
                        self._check_quotes(lines[n_consumed : start + reader.line_num])
                    yield line_offset + n_consumed + 1, cells
                    n_consumed = start + reader.line_num
            except csv.Error:
                if self.unfinished_lines is not None and start + reader.line_num == len(lines):
                    self.unfinished_lines.extend(lines[n_consumed:])
                    return
                # Resume at the next line, so that an unbalanced quote consumes no other row.
                n_consumed += 1
                if cells := self._split_leniently(lines[n_consumed - 1]):
                    yield line_offset + n_consumed, cells
                else:
                    reason = f"a quote is not closed, or a cell is over {MAX_MESSAGE_BYTES:,} bytes"
                    self._reject_row(report, line_offset + n_consumed, reason)

    def _check_quotes(self, lines: list[str]) -> None:
        """Raise `csv.Error` if the `lines` of one record are rows that two stray quotes joined."""
        separator_count = len(self.column_names) - 1
        first_line, *later_lines = filter(str.strip, lines)
        has_quoted_separator = self.separator in first_line.rpartition('"')[2]
        are_rows = first_line.count(self.separator) == separator_count and all(
            line.count(self.separator) >= separator_count for line in later_lines
        )
        if self.separator == "\t":
            is_joined = has_quoted_separator or (are_rows and separator_count > 0)
        else:
            # Prose has commas too, but with a space after each, and seldom several on each line.
            is_prose = any(f"{self.separator} " in line for line in lines)
            is_joined = are_rows and not is_prose and (has_quoted_separator or separator_count > 1)
        if is_joined:
            raise csv.Error("a quote is not closed on its line")

    def _split_leniently(self, line: str) -> list[str]:
        if len(line) > MAX_MESSAGE_BYTES:
            return []
        if self.separator == "\t":
            return line.split("\t")
        return [] if line.count('"') % 2 else _split_line(line, self.separator)

    def _reject_row(self, report: InputReport, line_number: int, reason: str) -> None:
        report.n_unparsable += 1
        report.add_outcome(
            f"{self.input_file.location_prefix}line {line_number}", Rejection(reason)
        )


def _count_lines(data: bytes) -> int:
    """Return the number of lines in `data`, including an unterminated last one."""
    return data.count(b"\n") + (0 if data.endswith(b"\n") else 1)


def select_column(name: str) -> pl.Expr:
    """Select the column `name` literally; `pl.col` would treat some names as regexes."""
    return pl.selectors.by_name(name).as_expr()


def _is_empty(cells: pl.Expr) -> pl.Expr:
    return cells.is_in(list(_NULL_TOKENS)).fill_null(True)


def open_csv(input_file: InputFile, aliases: ColumnAliases) -> CsvFile:
    """Detect the header line and separator of `input_file`: those with most names in `aliases`."""
    lines = io.StringIO(input_file.read_head().read_text(), newline="")
    if column_names := list(input_file.options.column_names):
        first_line = next(filter(str.strip, lines), "")[:MAX_MESSAGE_BYTES]
        separator = max(_SEPARATORS, key=lambda mark: len(_split_line(first_line, mark)))
        return _build_csv_file(input_file, separator, 0, column_names, aliases)
    best_score = (-1, 0)
    header_line = 0
    best_separator = ","
    header = [""]
    for line_number, line in enumerate(itertools.islice(lines, _HEADER_SEARCH_LINES), 1):
        for separator in _SEPARATORS:
            cells = _split_line(line[:MAX_MESSAGE_BYTES], separator)
            n_known = len(set(filter(aliases.is_known, cells)))
            n_non_empty = len(cells) - cells.count("")
            score = (n_known, min(n_non_empty, _MIN_TABLE_COLUMNS))
            if score > best_score:
                best_score = score
                header_line = line_number
                best_separator = separator
                header = cells
    return _build_csv_file(input_file, best_separator, header_line, header, aliases)


def _build_csv_file(
    input_file: InputFile,
    separator: str,
    header_line: int,
    header: list[str],
    aliases: ColumnAliases,
) -> CsvFile:
    names = aliases.resolve_names(header)
    for index, name in enumerate(names):
        if name in names[:index] and aliases.is_known(name):
            raise InputError(
                f"{input_file.path}, line {header_line}: two columns are named {format_value(name)}"
            )
        if not name or name in names[:index]:
            names[index] = f"\0{index}"
    return CsvFile(input_file, separator, header_line, header, names)


def _split_line(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells] or [""]
