"""Fixtures that write an input file and run a command on it."""

import json

import pytest
from typer.testing import CliRunner

from yoda_stream.cli import app


@pytest.fixture
def save(tmp_path):
    """Write text, bytes, or objects as JSON lines, and return the path."""

    def write_input(content, name="input"):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_input


@pytest.fixture
def invoke():
    """Run a command in this process. A `YodaError` is the result's `exception`."""
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)))
