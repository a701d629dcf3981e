"""Other people's programs, found on PATH. A missing one fails a test, and never skips it."""

import contextlib
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def find_tool(name):
    path = shutil.which(name)
    assert path, f"{name} is not on PATH; .ci/run shows how to install it"
    return path


def run_tool(name, *arguments, **options):
    """Return what it prints, if it succeeds."""
    command = [find_tool(name), *map(str, arguments)]
    completed = subprocess.run(command, capture_output=True, text=True, **options)
    assert completed.returncode == 0, f"{command}\n{completed.stdout}{completed.stderr}"
    return completed.stdout


@contextlib.contextmanager
def start_tool(name, *arguments, **options):
    with subprocess.Popen([find_tool(name), *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()
