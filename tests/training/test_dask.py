"""A compaction on a real Dask cluster, against a broker that requires a password."""

import signal
import urllib.request

import numpy as np
import pytest

from tests.support.broadcast import write_history_file
from tests.support.dask_cluster import DaskCluster
from tests.support.secured import PASSWORD, USER
from yoda_stream.demo.shop import Shop
from yoda_stream.kafka.stores.history_ranges import scan_range
from yoda_stream.models.serialization import load_model
from yoda_stream.settings import load_settings
from yoda_stream.training import job
from yoda_stream.training.runners import open_runner

pytestmark = pytest.mark.kafka

KILL_AT_FIRST_TASK = """
import os, signal
from distributed import WorkerPlugin

class Killer(WorkerPlugin):
    def transition(self, key, start, finish, **_):
        if finish == "executing":
            os.kill(os.getpid(), signal.SIGKILL)

async def dask_setup(worker):
    await worker.plugin_add(Killer())
"""


def test_dask_builds_the_local_model_despite_a_killed_worker(
    secured, command, namespace, tmp_path, monkeypatch
):
    secured.apply_plan(
        command("topics", "plan", "--principal", f"User:{USER}", kafka__replication=1)
    )
    clicks = Shop(200, 0).generate_history(600)
    command("import", write_history_file(tmp_path, clicks), broker=secured.broker.address)
    flags = secured.get_login_settings("PLAIN") | {"namespace": namespace, "cache_dir": tmp_path}
    flags |= {"kafka__password_file": None, "kafka__password": PASSWORD}
    assert job.run_compaction(load_settings(**flags), tmp_path / "local", 1).outcome == "published"

    with DaskCluster(tmp_path) as cluster:
        (tmp_path / "killer.py").write_text(KILL_AT_FIRST_TASK)
        killed, _ = cluster.start_workers([f"--preload={tmp_path}/killer.py"], [])
        settings = load_settings(**flags, compaction__dask_scheduler=cluster.address)
        # The gate would train two more models, which this test does not compare.
        monkeypatch.setattr(job, "_run_gate", lambda *_: job.GateDecision(True, ""))
        assert job.run_compaction(settings, tmp_path / "dask", 1).outcome == "published"
        assert killed.wait(90) == -signal.SIGKILL

        # Dask logs the arguments of a task that fails, and keeps them while its future lives.
        with open_runner(settings, tmp_path) as runner, pytest.raises(AttributeError):
            runner.executor.submit(scan_range, settings, (), None).result()
        failed = cluster.client.submit(scan_range, settings, (), None, pure=False)
        assert failed.exception()
        with urllib.request.urlopen(
            f"http://{cluster.http_address}/info/task/{failed.key}.html"
        ) as page:
            shown = page.read().decode()
        shown += cluster.client.run_on_scheduler(
            lambda dask_scheduler: str(
                [dask_scheduler.transition_log, [t.run_spec for t in dask_scheduler.tasks.values()]]
            )
        )
    shown += cluster.log_path.read_text()
    assert "Compute Failed" in shown
    assert "read_selection" in shown
    assert PASSWORD not in shown

    local_model = load_model(tmp_path / "local")
    dask_model = load_model(tmp_path / "dask")
    assert dask_model.info.n_events == len(clicks)
    assert dask_model.items.item_ids == local_model.items.item_ids
    np.testing.assert_equal(dask_model.arrays, local_model.arrays)
