"""Compiling in child processes, from a script that has no `__main__` guard."""

import os
import subprocess
import sys

import psutil
import pytest

from tests.support.kafka import wait_until
from tests.support.processes import has_exited

KERNELS = """
import os, pathlib, threading
from yoda_stream.kernels.jit import lean_kernel

@lean_kernel
def double(value):
    return 2 * value

@lean_kernel
def triple(value):
    return 3 * value

def compile_and_block():
    triple(1)
    pathlib.Path("pid.partial").write_text(str(os.getpid()))
    os.rename("pid.partial", "pid")
    threading.Event().wait()
"""
SCRIPT = """
import joblib, psutil, sys
from sample import compile_and_block, double, triple
from yoda_stream.kernels.compiler.parallel import compile_ahead

joblib.cpu_count = lambda: int(sys.argv[1])
with compile_ahead([compile_and_block]):
    double(1)
    print(len(psutil.Process().children()), flush=True)
    sys.stdin.read()
    print(triple(2), triple.stats.cache_hits.total())
print(len(psutil.Process().children()))
"""


@pytest.fixture
def start_script(tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/sample.py").write_text(KERNELS)
    (tmp_path / "source/script.py").write_text(SCRIPT)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return lambda core_count: subprocess.Popen(
        [sys.executable, "source/script.py", str(core_count)],
        cwd=tmp_path,
        env=environment,
        text=True,
        **pipes,
    )


def test_child_compiles_for_a_cold_run_only_and_ends_with_the_block(start_script, tmp_path):
    with start_script(2) as script:
        wait_until((tmp_path / "pid").exists)
        assert script.communicate()[0].split() == ["1", "6", "1", "0"]
    with start_script(2) as script:
        assert script.communicate()[0].split() == ["0", "6", "1", "0"]


def test_one_core_starts_no_child(start_script):
    with start_script(1) as script:
        assert script.communicate()[0].split() == ["0", "6", "0", "0"]


def test_child_ends_when_its_parent_is_killed(start_script, tmp_path):
    with start_script(2) as script:
        wait_until((tmp_path / "pid").exists)
        child = psutil.Process(int((tmp_path / "pid").read_text()))
        script.kill()
    wait_until(lambda: has_exited(child))
