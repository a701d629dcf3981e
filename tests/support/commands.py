"""Commands run within the test's own process, which spares a start-up each."""

import pytest

from tests.support.worker import as_environment
from yoda_stream.cli import app


@pytest.fixture
def command(namespace, tmp_path, capsys):
    """`command("models", "list", broker=...)` returns what it prints, or raises its error."""

    def run_command(*arguments, **flags):
        flags = {"namespace": namespace, "cache_dir": tmp_path, "kafka__partitions": 2, **flags}
        capsys.readouterr()
        with pytest.MonkeyPatch.context() as patch:
            for name, value in as_environment(flags).items():
                patch.setenv(name, value)
            app(list(map(str, arguments)), standalone_mode=False)
        return capsys.readouterr().out

    return run_command


@pytest.fixture
def yoda(command, broker):
    """`command` on the shared broker."""
    return lambda *arguments, **flags: command(*arguments, broker=broker.address, **flags)
