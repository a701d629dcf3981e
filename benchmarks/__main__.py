"""Run the benchmarks one after another, each in a process of its own, and print their rows."""

import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import build_option_parser

_DIRECTORY = Path(__file__).parent
_NAMES = sorted(
    path.stem
    for path in _DIRECTORY.glob("[a-z]*.py")
    if "    main(run_benchmark)" in path.read_text()
)

parser = build_option_parser()
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(_NAMES)}")
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(_NAMES):
    parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
flags = [f"--data={arguments.data}"] * bool(arguments.data) + ["--full"] * arguments.full

failed = []
for name in arguments.names or _NAMES:
    print(f"\n== {name}", flush=True)
    started = time.monotonic()
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *flags]).returncode:
        failed.append(name)
    print(f"{name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
