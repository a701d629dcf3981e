"""List the names that users' programs depend on, in the form of `public-names.json`."""

import re

import typer

import yoda_stream
from yoda_stream.cli import app


def list_command_names(command=None, prefix="yoda-stream"):
    """Return each command under `command`, alone and with each of its options."""
    command = command or typer.main.get_command(app)
    names = [prefix]
    for parameter in command.params:
        if parameter.param_type_name == "option":
            names += [f"{prefix} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts)]
    for word, subcommand in getattr(command, "commands", {}).items():
        names += list_command_names(subcommand, f"{prefix} {word}")
    return names


def list_setting_names():
    """Return the dotted path of each setting, and `path=value` for each value of a choice."""
    root = yoda_stream.Settings.model_json_schema()

    def walk_schema(schema, path):
        if "$ref" in schema:
            yield from walk_schema(root["$defs"][schema["$ref"].rpartition("/")[2]], path)
        yield from (f"{path}={value}" for value in schema.get("enum", []))
        for name, field in schema.get("properties", {}).items():
            field_path = f"{path}.{name}".removeprefix(".")
            yield field_path
            yield from walk_schema(field, field_path)
        nested = [*schema.get("anyOf", []), *schema.get("patternProperties", {}).values()]
        for child in (*nested, schema.get("items"), schema.get("additionalProperties")):
            if isinstance(child, dict):
                yield from walk_schema(child, path)

    return list(walk_schema(root, ""))


def list_metric_names(exposition):
    """Return the name and type of each metric in `exposition`, the body of `/metrics`."""
    names = re.findall(r"^# TYPE (yoda_.*)$", exposition, re.MULTILINE)
    return [name for name in names if not name.endswith("_created gauge")]


def list_openapi_names(description):
    """Return the operations, schemas and schema fields of an OpenAPI `description`."""
    names = [
        f"{method.upper()} {path} {operation['operationId']}"
        for path, operations in description["paths"].items()
        for method, operation in operations.items()
    ]
    for name, schema in description["components"]["schemas"].items():
        names += [name, *(f"{name}.{field}" for field in schema.get("properties", {}))]
    return names
