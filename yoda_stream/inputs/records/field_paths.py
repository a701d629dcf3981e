"""The path syntax of field mappings: `a.b`, `a[0].b`, `a[key=name].b`, `lines[].b` and `a + b`.

A "line" is one element of the array that `[]` marks, such as a line item of an order.
A path continues into a string that holds JSON.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from yoda_stream.errors import SettingsError
from yoda_stream.inputs.records.decoder import Record, decode_embedded_json
from yoda_stream.inputs.records.values import normalize_name, parse_id

Getter = Callable[[Any], Any]
JOIN_SEPARATOR = ":"
"""Separates the values of `a + b`."""
_SEGMENT = re.compile(
    r"\.?(?P<key>[^.\[\]]+)|\[(?P<index>\d+)\]|\[(?P<filter_key>[^=\]]+)=(?P<filter_value>[^\]]*)\]"
)


@dataclass(frozen=True, slots=True)
class FieldPath:
    """One compiled path."""

    text: str
    getter: Getter
    array_path: str | None
    """The text before `[]`. If set, `getter` takes one line instead of the record."""

    @property
    def root(self) -> str:
        """The top-level key."""
        return re.split(r"[.\[]", self.text)[0]


class MappedField:
    """The field `name`, read from the first of `expressions` that has a value.

    An expression is a path, or several joined by ` + `. Null and `""` count as missing.
    """

    def __init__(self, name: str, expressions: Iterable[str]) -> None:
        self.name = name
        self.alternatives = [
            [_compile_path(text.strip()) for text in expression.split(" + ")]
            for expression in expressions
        ]
        self.paths = [path for alternative in self.alternatives for path in alternative]
        self.is_per_line = any(path.array_path for path in self.paths)
        is_flat = all(not rest and first.root == first.text for first, *rest in self.alternatives)
        self._flat_keys = [path.text for path in self.paths] if is_flat else None
        self.only_key = self.paths[0].text if is_flat and len(self.paths) == 1 else None
        """The top-level key, if the field has no other path."""

    def get_value(self, record: Record, array_path: str | None = None, line: Any = None) -> Any:
        """Return the value in `record`, or in `line` of the array at `array_path`, or `None`."""
        if self._flat_keys is not None:
            for key in self._flat_keys:
                if (value := record.get(key)) is not None and value != "":
                    return value
            return None
        for alternative in self.alternatives:
            if len(alternative) == 1:
                path = alternative[0]
                if path.array_path is None:
                    value = path.getter(record)
                elif path.array_path == array_path:
                    value = path.getter(line)
                else:
                    continue
                if value is not None and value != "":
                    return value
            else:
                values = [path.getter(line if path.array_path else record) for path in alternative]
                if None not in values and "" not in values:
                    texts = [
                        value if type(value) is str else parse_id(value, self.name)
                        for value in values
                    ]
                    return JOIN_SEPARATOR.join(texts)
        return None

    def format_label(self) -> str:
        """Return the field's name for a message, with its paths if they differ from the name."""
        path_texts = [alternative[0].text for alternative in self.alternatives] or [self.name]
        if path_texts[0] == self.name:
            return self.name
        return f"{self.name} ({' or '.join(dict.fromkeys(path_texts))})"


class ColumnAliases:
    """Renames columns or keys to the names that `fields` use, such as `Item ID` to `item_id`."""

    def __init__(self, fields: Iterable[MappedField]) -> None:
        paths = [path for field in fields for path in field.paths]
        names = [name for path in paths for name in (path.text, path.root)]
        self._exact_names = set(names)
        self._name_by_normalized = {normalize_name(name): name for name in reversed(names)}

    def is_known(self, name: str) -> bool:
        """Return whether `name` matches a mapped name, ignoring case and punctuation."""
        return normalize_name(name) in self._name_by_normalized

    def is_exact(self, name: str) -> bool:
        """Return whether `name` equals a mapped name."""
        return name in self._exact_names

    def resolve_names(self, names: Iterable[str]) -> list[str]:
        """Replace each of `names` by the mapped name it matches, unless that makes a duplicate."""
        resolved_names = list(names)
        used_names = set(resolved_names)
        for index, name in enumerate(resolved_names):
            mapped_name = self._name_by_normalized.get(normalize_name(name))
            if mapped_name and name not in self._exact_names and mapped_name not in used_names:
                resolved_names[index] = mapped_name
                used_names.add(mapped_name)
        return resolved_names

    def rename_fields(self, record: Record) -> Record:
        """Return `record` with `resolve_names` applied to its keys."""
        if self._exact_names.issuperset(record):
            return record
        return dict(zip(self.resolve_names(record), record.values(), strict=True))


def compile_getter(text: str) -> Getter:
    """Return a function that gets the value at the path `text`, or `None` if there is none."""
    if text.endswith("."):  # A column header such as `Item No.`
        return _compile_segment(key=text)
    matches = list(_SEGMENT.finditer(text))
    if "".join(match[0] for match in matches) != text:
        raise SettingsError(
            f'inputs: "{text}" is not a path such as a.b, a[0].b, a[].b or a[key=name].b'
        )
    segments = [(match["key"], _compile_segment(**match.groupdict())) for match in matches]
    if len(segments) == 1:
        [(_, getter)] = segments
        return getter

    def get_nested(value: Any) -> Any:
        if type(value) is dict and text in value:  # A column name may contain dots.
            return value[text]
        for key, getter in segments:
            # The inline lookup avoids a function call in the common case.
            if key and type(value) is dict:
                value = value.get(key)
            else:
                value = getter(decode_embedded_json(value))
            if value is None:
                break
        return value

    return get_nested


def _compile_path(text: str) -> FieldPath:
    array_path, brackets, line_path = text.partition("[]")
    if not array_path:
        raise SettingsError(f'inputs: the path "{text}" names no field')
    if not brackets:
        return FieldPath(text, compile_getter(text), None)
    return FieldPath(text, compile_getter(line_path.removeprefix(".")), array_path)


def _compile_segment(
    key: str | None = None,
    index: str | None = None,
    filter_key: str | None = None,
    filter_value: str | None = None,
) -> Getter:
    if key is not None:
        return lambda value: value.get(key) if type(value) is dict else None
    if index is not None:
        offset = int(index)
        return lambda value: value[offset] if type(value) is list and offset < len(value) else None

    def find_element(value: Any) -> Any:
        if type(value) is list:
            for element in value:
                if type(element) is dict and str(element.get(filter_key)) == filter_value:
                    return element
        return None

    return find_element
