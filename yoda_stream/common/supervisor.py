"""Runs a command that cannot outlive the process that started it.

The supervisor waits on its standard input, a pipe that closes however its parent ends, even by
`kill -9`. It then kills the command and removes a scratch directory. It prints the command's
process id, redirects its output to standard error, and exits with its status, as a shell would.
"""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

_SIGNAL_STATUS_BASE = 128


def build_supervised_command(command: list[str], scratch_directory: Path) -> list[str]:
    """Return the command line that runs `command` under a supervisor of `scratch_directory`."""
    return [sys.executable, "-IS", __file__, str(scratch_directory), *command]


def _supervise_command(scratch_directory: str, command: list[str]) -> int:
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    parent_exited = threading.Event()

    def watch_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        parent_exited.set()
        child.kill()

    threading.Thread(target=watch_parent, daemon=True).start()
    try:
        print(child.pid, flush=True)
    finally:
        status = child.wait()
        if parent_exited.is_set():
            shutil.rmtree(scratch_directory, ignore_errors=True)
    return status if status >= 0 else _SIGNAL_STATUS_BASE - status


if __name__ == "__main__":
    sys.exit(_supervise_command(sys.argv[1], sys.argv[2:]))
