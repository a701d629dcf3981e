"""Reading a file as blocks of UTF-8 text, so that its size does not bound memory."""

import codecs
import contextlib
import functools
import gzip
import io
import itertools
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from yoda_stream.errors import InputError

PARQUET_MAGIC = b"PAR1"
_XML_DECLARATION = b"<?xml"
"""It names the encoding, which the XML parser applies."""
_GZIP_MAGIC = b"\x1f\x8b"
_MAGIC_BYTES = 4
_UNSUPPORTED_BY_MAGIC = {
    b"Obj\x01": "Avro is not read; convert it to JSON Lines or Parquet",
    b"PK\x03\x04": "a workbook or a zip archive is not read; save it as CSV UTF-8, or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook is not read; save it as CSV UTF-8",
    b"\x28\xb5\x2f\xfd": "zstd is not read; unpack it, or use gzip",
    b"\xfd7zX": "xz is not read; unpack it, or use gzip",
    b"BZh9": "bzip2 is not read; unpack it, or use gzip",
}
_OBJECT_BOUNDARY = re.compile(rb"\}\s*,(?=\s*\{)")
_BOUNDARY_SEARCH_BYTES = 1 << 20
_MAX_BOUNDARY_ATTEMPTS = 500
_PRETTY_OBJECT_BOUNDARY = re.compile(rb"(?<=\n\})\s*\n(?=\{)")

_split_json_array = msgspec.json.Decoder(list[msgspec.Raw]).decode


def read_blocks(path: Path, encoding: str, block_bytes: int | None) -> Iterator[bytes]:
    """Yield `path`, decompressed and converted from `encoding`, in blocks of about `block_bytes`.

    There is at least one block, and exactly one if `block_bytes` is `None`.
    """
    blocks = _read_decompressed(path, block_bytes)
    first = next(blocks, b"")
    if cause := _UNSUPPORTED_BY_MAGIC.get(first[:_MAGIC_BYTES]):
        raise InputError(f"{path}: {cause}")
    if first.startswith(PARQUET_MAGIC):
        yield from itertools.chain([first], blocks)
        return
    if encoding != "utf-8" and not first.startswith(_XML_DECLARATION):
        blocks = _convert_to_utf8(path, first, blocks, encoding)
        first = next(blocks, b"")
    ends_lines_with_cr = b"\n" not in first  # As Excel's "CSV (Macintosh)" does.
    for block in itertools.chain([first.removeprefix(codecs.BOM_UTF8)], blocks):
        yield block.replace(b"\r", b"\n") if ends_lines_with_cr else block


def align_to_lines(blocks: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
    """Yield the bytes of `blocks` in runs of whole lines, each with whether it is the last."""
    pending: list[bytes] = []
    for block, following in itertools.pairwise(itertools.chain(blocks, [None])):
        assert block is not None
        if following is None:
            yield b"".join([*pending, block]), True
        elif stop := block.rfind(b"\n") + 1:
            yield b"".join([*pending, block[:stop]]), False
            pending = [block[stop:]]
        else:
            pending.append(block)


def split_json_array(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the elements of the JSON array in `blocks`. Raise `ValueError` if it is invalid."""
    blocks = iter(blocks)
    data = next(blocks)
    consumed_bytes = 0
    for block in blocks:
        elements, stop = split_leading_elements(data)
        if not elements:
            data = b"".join([data, block, *blocks])
            break
        yield from elements
        consumed_bytes += stop - 1
        data = b"[" + data[stop:] + block
    try:
        elements = list(map(bytes, _split_json_array(data)))
    except ValueError as error:
        message = re.sub(r"(?<=byte )\d+", lambda n: str(int(n[0]) + consumed_bytes), str(error))
        raise ValueError(message) from None
    yield from elements


def split_leading_elements(data: bytes) -> tuple[list[bytes], int]:
    """Return the whole elements of the truncated JSON array `data`, and the offset after them.

    A closing bracket makes valid JSON only after a top-level element.
    """
    search_start = max(len(data) - _BOUNDARY_SEARCH_BYTES, 0)
    boundaries = list(_OBJECT_BOUNDARY.finditer(data, search_start))
    for boundary in reversed(boundaries[-_MAX_BOUNDARY_ATTEMPTS:]):
        with contextlib.suppress(ValueError):
            elements = _split_json_array(data[: boundary.start()] + b"}]")
            return list(map(bytes, elements)), boundary.end()
    return [], 0


def split_pretty_objects(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the indented JSON objects that follow one another in `blocks`."""
    pending = b""
    for block in blocks:
        *objects, pending = _PRETTY_OBJECT_BOUNDARY.split(pending + block)
        yield from objects
    yield pending


def split_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the lines of `blocks`."""
    return itertools.chain.from_iterable(io.BytesIO(run) for run, _ in align_to_lines(blocks))


@contextlib.contextmanager
def report_decode_errors(path: Path, encoding: str, line_offset: int) -> Iterator[None]:
    """Raise `InputError` for bytes that are not `encoding`, after `line_offset` lines of `path`."""
    try:
        yield
    except UnicodeDecodeError as error:
        line_number = line_offset + error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line_number}: not {encoding.upper()} text. Save it as UTF-8, or name "
            'its encoding in inputs.encoding, such as "cp1252" or "utf-16"'
        ) from None


def _read_decompressed(path: Path, block_bytes: int | None) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            is_gzip = file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC)
            stream = gzip.GzipFile(fileobj=file) if is_gzip else file
            yield from iter(functools.partial(stream.read, block_bytes or -1), b"")
    except gzip.BadGzipFile, EOFError, zlib.error:
        raise InputError(f"{path}: the gzip file is corrupt or truncated") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def _convert_to_utf8(
    path: Path, first: bytes, later_blocks: Iterable[bytes], encoding: str
) -> Iterator[bytes]:
    codec = codecs.lookup(encoding).name
    # Unlike `bytes.decode`, an incremental decoder assumes no byte order.
    if codec == "utf-16" and not first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        codec += f"-{sys.byteorder[0]}e"
    decoder = codecs.getincrementaldecoder(codec)()
    line_offset = 0
    for block in itertools.chain([first], later_blocks, [b""]):
        with report_decode_errors(path, encoding, line_offset):
            text = decoder.decode(block, final=not block)
        line_offset += block.count(b"\n")
        if text:
            yield text.encode()
