"""The kernel cache, through processes that import an edited package."""

import os
import subprocess
import sys

import pytest

SOURCES = {
    "__init__.py": "from .constants import OFFSET\n",
    "constants.py": "OFFSET = 1\n",
    "steps.py": """
from yoda_stream.kernels.jit import inline

@inline
def scale_value(value):
    return 10 * value
""",
    "pairs.py": """
from collections import namedtuple

Pair = namedtuple("Pair", "low high")
""",
    "__main__.py": """
from yoda_stream.kernels.jit import kernel
from sample import steps
from . import OFFSET
from .pairs import Pair

@kernel
def compute_total(pair):
    "A docstring."
    return steps.scale_value(pair.high) + OFFSET

print(compute_total(Pair(2, 3)), sum(compute_total.stats.cache_hits.values()))
""",
}


@pytest.fixture
def run_edited(tmp_path):
    """Return a function that edits the package, runs it, and returns the total and cache hits."""
    package = tmp_path / "sample"
    package.mkdir()
    for name, source in SOURCES.items():
        (package / name).write_text(source)

    def run_package(name="__main__.py", old="", new=""):
        (package / name).write_text((package / name).read_text().replace(old, new))
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-B", "-m", "sample"]
        output = subprocess.check_output(command, cwd=tmp_path, env=environment)
        return tuple(map(int, output.split()))

    assert run_package() == (31, 0)
    return run_package


def test_kernel_is_recompiled_after_an_edit_to_anything_it_references(run_edited):
    assert run_edited("constants.py", "1", "2") == (32, 0)
    assert run_edited("steps.py", "10", "20") == (62, 0)
    assert run_edited("pairs.py", "low high", "high low") == (42, 0)


def test_kernel_is_loaded_from_the_cache_after_an_edit_to_its_docstring(run_edited):
    assert run_edited("__main__.py", "A docstring.", "Another docstring.") == (31, 1)
