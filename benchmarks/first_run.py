"""Commands from start to result with an empty kernel cache, and then with a full one."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Measurement, Options, main
from yoda_stream.demo.broker_dependencies import resolve_class_path
from yoda_stream.demo.shop import Shop
from yoda_stream.settings import Settings

_N_ITEMS = 3000
_N_EVENTS = 80_000
_FIRST_LIST_TEXT = " clicked "


def time_command(cache_directory: Path, *arguments: object, until_text: str = "") -> float:
    """Return the seconds until the command prints `until_text` or, without one, exits."""
    started = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", "yoda_stream", *map(str, arguments)],
        env=os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        assert process.stdout is not None
        lines = []
        for line in process.stdout:
            lines.append(line)
            if until_text and until_text in line:
                elapsed_s = time.monotonic() - started
                process.terminate()
                process.communicate()
                return elapsed_s
    if process.returncode or until_text:
        raise RuntimeError("".join(lines))
    return time.monotonic() - started


def measure_command(
    label: str, at_most: float | None, *arguments: object, until_text: str = ""
) -> list[Measurement]:
    with tempfile.TemporaryDirectory() as directory:
        first_s = time_command(Path(directory), *arguments, until_text=until_text)
        second_s = time_command(Path(directory), *arguments, until_text=until_text)
    return [
        Measurement(f"{label}, with no compiled kernel", first_s, "s", at_most=at_most),
        Measurement("  The same again", second_s, "s"),
    ]


def measure_evaluate() -> list[Measurement]:
    with tempfile.TemporaryDirectory() as directory:
        events = Path(directory, "events.parquet")
        Shop(_N_ITEMS).generate_history(_N_EVENTS // 4).tail(_N_EVENTS).write_parquet(events)
        return measure_command(f"`evaluate` on {_N_EVENTS:,} events", 35, "evaluate", events)


def measure_demo() -> list[Measurement]:
    resolve_class_path(Settings())  # Downloading Kafka is not counted.
    return measure_command("`demo` to its first list", 45, "demo", until_text=_FIRST_LIST_TEXT)


def measure_compile() -> list[Measurement]:
    return measure_command("`compile --all`", None, "compile", "--all")


def run_benchmark(options: Options) -> list[Measurement]:
    return [*measure_evaluate(), *measure_demo(), *measure_compile()]


if __name__ == "__main__":
    main(run_benchmark)
