"""Three brokers that replicate every topic. Faults never target the controller."""

import base64
import contextlib
import itertools
import uuid

from yoda_stream.demo.broker import LocalBroker, find_free_port

_COMMON_PROPERTIES = {
    "offsets.topic.replication.factor": "3",
    "offsets.topic.num.partitions": "3",
    "transaction.state.log.replication.factor": "3",
    "transaction.state.log.min.isr": "2",
    "transaction.state.log.num.partitions": "3",
    "broker.heartbeat.interval.ms": "500",
    "broker.session.timeout.ms": "3000",
    "leader.imbalance.check.interval.seconds": "3",
}


class ReplicatedCluster(contextlib.ExitStack):
    """A three-broker cluster that stores its logs under `data_directory`."""

    def __init__(self, data_directory):
        super().__init__()
        self._data_directory = data_directory

    def __enter__(self):
        with contextlib.ExitStack() as started:
            first = started.enter_context(
                LocalBroker(
                    data_directory=self._data_directory / "1", properties=_COMMON_PROPERTIES
                )
            )
            others = [started.enter_context(self._create_follower(first, node)) for node in (2, 3)]
            self.push(started.pop_all())
        self.address = ",".join(broker.address for broker in (first, *others))
        self._fault_targets = itertools.cycle(others)
        return self

    def restart(self, kill):
        next(self._fault_targets).restart(kill)

    def pause(self):
        self._paused = next(self._fault_targets)
        self._paused.pause()

    def resume(self):
        self._paused.resume()

    def _create_follower(self, first, node):
        meta = (self._data_directory / "1/meta.properties").read_text().splitlines()
        cluster = next(line for line in meta if line.startswith("cluster.id="))
        directory = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        (data := self._data_directory / str(node)).mkdir()
        lines = ["version=1", cluster, f"node.id={node}", f"directory.id={directory}"]
        (data / "meta.properties").write_text("\n".join(lines))
        listener = f"PLAINTEXT://127.0.0.1:{(port := find_free_port())}"
        properties = {
            "process.roles": "broker",
            "node.id": str(node),
            "listeners": listener,
            "advertised.listeners": listener,
            "controller.quorum.voters": f"1@{first.get_listener_address('CONTROLLER')}",
        }
        return LocalBroker(
            port=port, data_directory=data, properties=_COMMON_PROPERTIES | properties
        )
