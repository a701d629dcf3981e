"""A kernel that compiles on first use would stop the whole worker for seconds."""

import subprocess
import sys
from pathlib import Path

from tests.support.broadcast import save_to_directory
from tests.support.stream import train_shop_model

READ_SCRIPT = """
import gc, pathlib, sys
from tests.support.engine import EngineFixture
from tests.support.stream import get_shop
from yoda_stream.engine.warm_up import warm_up_engine
from yoda_stream.models.registry import open_scorer
from yoda_stream.models.serialization import load_model

def list_compiled():
    kernels = [value for value in gc.get_objects() if type(value).__name__ == "KernelDispatcher"]
    return {(kernel.__name__, len(kernel.signatures)) for kernel in kernels}

engine = EngineFixture()
warm_up_engine(engine)
before = list_compiled()
engine.upsert_items(*get_shop().build_catalog())
engine.swap_model(open_scorer(load_model(pathlib.Path(sys.argv[1]))))
engine.send_click("s", get_shop().build_catalog()[0].item_id)
engine.recommend("s")
for placement in engine.settings.placements:
    engine.recommend("s", placement, on_screen=["new", "newer"], basket=["other"], explain=True)
engine.inspect_session("s")
engine.sessions.list_recent([0], 1)
assert before and list_compiled() == before, list_compiled() - before
"""


def test_first_model_and_reads_load_no_kernel_after_the_warm_up(tmp_path):
    command = [sys.executable, "-c", READ_SCRIPT, save_to_directory(train_shop_model(), tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert result.returncode == 0, result.stderr
