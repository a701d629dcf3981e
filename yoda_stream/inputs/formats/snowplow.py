"""Decoding of Snowplow's enriched TSV into the JSON structure that its mapping reads."""

import functools
import re

from yoda_stream.inputs.records.decoder import Record, decode_json_object
from yoda_stream.inputs.records.outcomes import RecordError

_N_COLUMNS = 131
_COLUMN_INDICES = {
    "app_id": 0,
    "collector_tstamp": 3,
    "event": 5,
    "event_id": 6,
    "user_id": 12,
    "domain_userid": 15,
    "network_userid": 17,
    "se_category": 53,
    "se_action": 54,
    "se_label": 55,
    "se_property": 56,
    "domain_sessionid": 123,
    "derived_tstamp": 124,
    "event_name": 126,
}
_CONTEXTS_INDEX = 52
_UNSTRUCT_EVENT_INDEX = 58
_DERIVED_CONTEXTS_INDEX = 122


def decode_enriched_event(data: bytes) -> Record:
    """Decode `data`, one enriched event as TSV or JSON. This is a `Decoder`."""
    if data.lstrip()[:1] == b"{" or b"\t" not in data:
        return decode_json_object(data)
    cells = data.split(b"\t")
    if len(cells) <= _COLUMN_INDICES["event_name"] or b"".join(cells[_N_COLUMNS:]).strip():
        raise RecordError(
            f"an enriched event has {_N_COLUMNS} columns, with tabs between", len(cells)
        )
    if b'\t"' in data:  # A spreadsheet saved the file and quoted its JSON cells.
        cells = [
            cell[1:-1].replace(b'""', b'"') if cell[:1] == b'"' == cell[-1:] else cell
            for cell in cells
        ]
    try:
        record: Record = {name: cells[index].decode() for name, index in _COLUMN_INDICES.items()}
        if cells[_UNSTRUCT_EVENT_INDEX]:
            event = decode_json_object(cells[_UNSTRUCT_EVENT_INDEX])["data"]
            record[_build_field_name("unstruct_event", event["schema"])] = event["data"]
        for cell in filter(None, (cells[_CONTEXTS_INDEX], cells[_DERIVED_CONTEXTS_INDEX])):
            for entity in decode_json_object(cell)["data"]:
                record.setdefault(_build_field_name("contexts", entity["schema"]), []).append(
                    entity["data"]
                )
    except UnicodeDecodeError:
        raise RecordError("the record is not UTF-8") from None
    except KeyError, TypeError, ValueError:
        raise RecordError("contexts or unstruct_event is not self-describing JSON") from None
    return record


@functools.lru_cache(maxsize=256)
def _build_field_name(prefix: str, schema: str) -> str:
    """Name the field of `iglu:vendor/name/format/1-0-0` as Snowplow's analytics SDKs do."""
    vendor, name, _, version = str(schema).removeprefix("iglu:").split("/")
    name = re.sub(r"([^A-Z_])([A-Z])", r"\1_\2", name)
    return re.sub(r"[.-]", "_", f"{prefix}_{vendor}_{name}_{version.split('-')[0]}").lower()
