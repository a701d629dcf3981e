"""The model file: one safetensors file of plain arrays, with a format version and a checksum."""

import os
import time
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import safetensors
import xxhash

from yoda_stream.common.spill import iterate_chunks, map_file
from yoda_stream.errors import ModelError
from yoda_stream.kernels.array_types import Array
from yoda_stream.models.history import History
from yoda_stream.models.model import ItemIds, ItemIndex, Model, ModelInfo

FORMAT_VERSION = 1
_METADATA_KEY = "yoda-stream"
_IDS_PER_CHUNK = 20_000  # Decoding holds the GIL, so a loading thread takes small chunks.
_LENGTH_PREFIX_BYTES = 8  # A safetensors file starts with the length of its header.
_MAX_POPULARITY = 2**62
_VERSION_DIGEST_LENGTH = 6


class _FormatHeader(msgspec.Struct):
    format: int


class _Header(_FormatHeader):
    checksum: str
    info: ModelInfo


def build_versioned_model(
    algorithm: str,
    options: dict[str, int | float | bool | str | None],
    history: History,
    arrays: dict[str, Array],
    trained_ms: int,
) -> Model:
    """Return the `arrays` that `algorithm` learned from `history` as a versioned model.

    The version is derived from `trained_ms` and a digest of the arrays and `options`.
    """
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    digest = _compute_checksum(_collect_tensors(history.items, arrays), (algorithm, options))
    timestamp = time.strftime("%Y%m%dT%H%MZ", time.gmtime(trained_ms / 1000))
    info = ModelInfo(
        algorithm=algorithm,
        version=f"{timestamp}-{digest[:_VERSION_DIGEST_LENGTH]}",
        trained_ms=trained_ms,
        data_end_ms=history.end_ms,
        n_events=len(history.events),
        n_sessions=history.n_sessions,
        options=options,
    )
    return Model(info, history.items, arrays)


def save_model(model: Model, path: Path) -> None:
    """Write `model` to `path` atomically."""
    tensors = _collect_tensors(model.items, model.arrays)
    header = _Header(FORMAT_VERSION, _compute_checksum(tensors, model.info), model.info)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        _write_file(temporary_path, tensors, header)
        temporary_path.replace(path)
    except OSError as error:
        temporary_path.unlink(missing_ok=True)
        raise ModelError(f"{path}: cannot write the model: {error}") from error


def _write_file(path: Path, tensors: dict[str, Array], header: _Header) -> None:
    """Stream the tensors in chunks: safetensors would make all spilled arrays resident at once."""
    # The widest types come first, so that every tensor is aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
    layout: dict[str, object] = {
        "__metadata__": {_METADATA_KEY: msgspec.json.encode(header).decode()}
    }
    offset = 0
    for name in names:
        array = tensors[name]
        layout[name] = {
            "dtype": f"{array.dtype.kind.upper()}{8 * array.itemsize}",
            "shape": array.shape,
            "data_offsets": (offset, offset + array.nbytes),
        }
        offset += array.nbytes
    encoded = msgspec.json.encode(layout)
    encoded += b" " * (-len(encoded) % _LENGTH_PREFIX_BYTES)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(_LENGTH_PREFIX_BYTES, "little") + encoded)
        for name in names:
            file.writelines(iterate_chunks(tensors[name]))


def load_model(path: Path, is_pageable: bool = False) -> Model:
    """Memory-map and verify the file at `path`. `open_scorer` validates the algorithm's arrays.

    If `is_pageable`, it leaves resident memory as spilled arrays do, which a worker's must not.
    """
    try:
        header, tensors = _map_file(path, is_pageable)
        if _compute_checksum(tensors, header.info) != header.checksum:
            raise ModelError(f"the file is corrupt: checksum {header.checksum} does not match")
        items = _read_item_index(Model(header.info, History.empty().items, tensors))
    except FileNotFoundError as error:
        raise ModelError(f"{path}: no such file") from error
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise ModelError(f"{path}: not a whole yoda-stream model file ({error})") from error
    arrays = {name: array for name, array in tensors.items() if not name.startswith("items.")}
    return Model(header.info, items, arrays)


def _map_file(path: Path, is_pageable: bool) -> tuple[_Header, dict[str, Array]]:
    """Map the tensors directly: safetensors would copy each array while holding the GIL."""
    with safetensors.safe_open(path, "numpy") as file:
        header_json = (file.metadata() or {})[_METADATA_KEY]
        if (
            format_version := msgspec.json.decode(header_json, type=_FormatHeader).format
        ) != FORMAT_VERSION:
            raise ModelError(
                f"model format {format_version} is not the format {FORMAT_VERSION}"
                " that this release reads; upgrade yoda-stream"
            )
        layout = [(name, file.get_slice(name)) for name in file.offset_keys()]
        shapes = [
            (name, _to_numpy_dtype(tensor.get_dtype()), tensor.get_shape())
            for name, tensor in layout
        ]
    # Copy-on-write makes the arrays writable, so kernels compile once for fresh and loaded models.
    data = map_file(path) if is_pageable else np.asarray(np.memmap(path, mode="c"))
    offset = _LENGTH_PREFIX_BYTES + int(data[:_LENGTH_PREFIX_BYTES].view("<u8")[0])
    tensors = {}
    for name, dtype, shape in shapes:
        tensors[name] = np.ndarray(shape, dtype, data, offset)
        offset += tensors[name].nbytes
    return msgspec.json.decode(header_json, type=_Header), tensors


def _to_numpy_dtype(name: str) -> str:
    kind = {"F": "f", "I": "i", "U": "u"}[name[0]]
    return f"<{kind}{int(name[1:]) // 8}"


def _collect_tensors(items: ItemIndex, arrays: dict[str, Array]) -> dict[str, Array]:
    ids = items.item_ids
    chunks = (ids[start : start + _IDS_PER_CHUNK] for start in range(0, len(ids), _IDS_PER_CHUNK))
    return {
        "items.ids": np.frombuffer(msgspec.json.Encoder().encode_lines(chunks), np.uint8),
        "items.variant_rows": items.variant_rows,
        "items.popularity": items.popularity,
        **arrays,
    }


def _read_item_index(stored: Model) -> ItemIndex:
    popularity = stored.require_array("items.popularity", np.float32, (None,), (0, _MAX_POPULARITY))
    variant_rows = stored.require_array(
        "items.variant_rows", np.int32, (None,), (0, len(popularity))
    )
    item_ids = ItemIds()
    for chunk in stored.require_array("items.ids", np.uint8, (None,)).tobytes().splitlines():
        item_ids.series.append(
            pl.Series(msgspec.json.decode(chunk, type=list[str]), dtype=pl.String)
        )
    if len(item_ids) != len(popularity) + len(variant_rows):
        raise ModelError(
            f"model array 'items.ids' has {len(item_ids)} ids for {len(popularity)} rows"
            f" and {len(variant_rows)} other variants"
        )
    if (np.diff(popularity) > 0).any():
        raise ModelError("model array 'items.popularity' must be non-increasing")
    return ItemIndex(item_ids, variant_rows, popularity)


def _compute_checksum(tensors: dict[str, Array], description: object) -> str:
    digest = xxhash.xxh3_128(msgspec.json.encode(description, order="sorted"))
    for name, array in sorted(tensors.items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode())
        for chunk in iterate_chunks(array):
            digest.update(chunk)
    return digest.hexdigest()
