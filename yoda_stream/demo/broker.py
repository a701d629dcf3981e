"""A real single-node Apache Kafka on loopback, for the demo and the tests."""

import base64
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from yoda_stream.common.supervisor import build_supervised_command
from yoda_stream.demo.broker_dependencies import find_java, resolve_class_path
from yoda_stream.errors import BrokerError
from yoda_stream.settings import Settings, load_settings

HOST = "127.0.0.1"
_UNESCAPED = frozenset(range(ord(" "), ord("~") + 1)) - {ord("\\")}
_START_TIMEOUT_S = 180
_STOP_TIMEOUT_S = 30
_JVM_OPTIONS = (
    "-Xms256m",
    "-Xmx768m",
    "-Xmn96m",
    "-XX:+UseSerialGC",
    "-XX:MaxTenuringThreshold=1",  # Cuts its pauses from about 10 ms to 7.
    "-XX:-UsePerfData",
    "-XX:+ExitOnOutOfMemoryError",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",
)
_STARTED_MESSAGE = "Kafka Server started"
_PROPERTIES = {
    "process.roles": "broker,controller",
    "node.id": "1",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "auto.create.topics.enable": "false",
    "offsets.topic.replication.factor": "1",
    "offsets.topic.num.partitions": "1",
    "transaction.state.log.replication.factor": "1",
    "transaction.state.log.min.isr": "1",
    "transaction.state.log.num.partitions": "1",
    "group.initial.rebalance.delay.ms": "0",
    "group.min.session.timeout.ms": "1000",
    "num.network.threads": "2",
    "num.io.threads": "4",
    "background.threads": "2",
    "group.coordinator.threads": "1",
    "log.cleaner.dedupe.buffer.size": str(32 << 20),
}


def find_free_port() -> int:
    """Return a loopback port that is not in use."""
    with socket.create_server((HOST, 0)) as server:
        return int(server.getsockname()[1])


class LocalBroker:
    """A broker process that runs within a `with` block, and never outlives this process.

    It listens on `port`, and finds its jars through `settings`. Without `data_directory`, its
    records are deleted when it stops. `listeners` names further listeners with their security
    protocols, and `properties` adds to Kafka's own settings. `lock_file` pins another release.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        port: int | None = None,
        data_directory: Path | None = None,
        *,
        listeners: Mapping[str, str] | None = None,
        properties: Mapping[str, str] | None = None,
        lock_file: Path | None = None,
    ) -> None:
        self._settings = settings or load_settings()
        self._data_directory = data_directory
        self._protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", **(listeners or {})}
        self._ports = {name: find_free_port() for name in self._protocols}
        self._ports["PLAINTEXT"] = port or self._ports["PLAINTEXT"]
        self._properties = properties or {}
        self._lock_file = lock_file
        self._supervisor: subprocess.Popen[bytes] | None = None
        self.pid = 0

    @property
    def address(self) -> str:
        return self.get_listener_address("PLAINTEXT")

    def get_listener_address(self, listener: str) -> str:
        """Return the `host:port` of the listener named `listener`."""
        return f"{HOST}:{self._ports[listener]}"

    def __enter__(self) -> Self:
        self._temporary_directory = Path(tempfile.mkdtemp(prefix="yoda-kafka-"))
        self._log_path = self._temporary_directory / "kafka.log"
        self._config_path = self._temporary_directory / "kafka.properties"
        try:
            self._configure_storage()
            self.start()
        except BaseException as error:
            self.__exit__()
            if isinstance(error, OSError):
                raise BrokerError(f"cannot start the local broker: {error}") from error
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(kill=self._data_directory is None)
        shutil.rmtree(self._temporary_directory, ignore_errors=True)

    def start(self) -> None:
        """Start, or start again after `stop`, and wait until it serves."""
        supervisor = self._launch_java("kafka.Kafka", str(self._config_path))
        deadline = time.monotonic() + _START_TIMEOUT_S
        while _STARTED_MESSAGE not in self._read_log():
            if supervisor.poll() is not None or time.monotonic() > deadline:
                raise self._build_error("did not start")
            time.sleep(0.05)

    def stop(self, kill: bool = False) -> None:
        """Stop the broker: with SIGKILL if `kill`, else with SIGTERM."""
        if self._supervisor is None:
            return
        self._send_signal(signal.SIGKILL if kill else signal.SIGTERM)
        self.resume()
        try:
            self._supervisor.wait(_STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._send_signal(signal.SIGKILL)
        self._supervisor.wait()
        self._supervisor.communicate()
        self._supervisor = None

    def restart(self, kill: bool = False) -> None:
        """Stop the broker, with SIGKILL if `kill`, and start it on the same data."""
        self.stop(kill)
        self.start()

    def pause(self) -> None:
        """Suspend the broker's process."""
        self._send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        """Continue the process after `pause`."""
        self._send_signal(signal.SIGCONT)

    def wait(self) -> None:
        """Block while it runs; raise if it ends by itself."""
        if self._supervisor is not None:
            self._supervisor.wait()
            raise self._build_error("stopped")

    def _configure_storage(self) -> None:
        try:
            socket.create_server((HOST, self._ports["PLAINTEXT"])).close()
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            raise BrokerError(f"cannot listen on {self.address}: {cause}") from error
        jars = os.pathsep.join(map(str, resolve_class_path(self._settings, self._lock_file)))
        # The compression libraries unpack native code into the temporary directory.
        tmpdir_option = f"-Djava.io.tmpdir={self._temporary_directory}"
        self._java_command = [str(find_java()), *_JVM_OPTIONS, tmpdir_option, "-cp", jars]
        data_directory = (self._data_directory or self._temporary_directory / "data").absolute()
        properties = {
            **_PROPERTIES,
            **self._build_listener_properties(),
            "log.dirs": str(data_directory),
            **self._properties,
        }
        self._config_path.write_text(
            "".join(f"{key}={_escape_property(value)}\n" for key, value in properties.items())
        )
        if (data_directory / "meta.properties").exists():
            return
        if data_directory.exists() and any(data_directory.iterdir()):
            raise BrokerError(f"{data_directory} is neither empty nor a broker's data directory")
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        arguments = ["format", f"--cluster-id={cluster_id}", f"--config={self._config_path}"]
        if self._launch_java(
            "-XX:TieredStopAtLevel=1", "kafka.tools.StorageTool", *arguments
        ).wait():
            raise self._build_error(f"cannot use {data_directory}")
        self.stop()

    def _build_listener_properties(self) -> dict[str, str]:
        listeners = ",".join(
            f"{name}://{self.get_listener_address(name)}" for name in self._protocols
        )
        return {
            "listeners": listeners,
            "advertised.listeners": listeners,
            "listener.security.protocol.map": ",".join(map(":".join, self._protocols.items())),
            # A fixed quorum is not stored with the data, so the port may differ on the next run.
            "controller.quorum.voters": f"1@{self.get_listener_address('CONTROLLER')}",
        }

    def _launch_java(self, *arguments: str) -> subprocess.Popen[bytes]:
        with self._log_path.open("wb") as output:
            # In a session of its own, Ctrl-C reaches it only through us, after its clients end.
            self._supervisor = subprocess.Popen(
                build_supervised_command(
                    [*self._java_command, *arguments], self._temporary_directory
                ),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                start_new_session=True,
            )
        assert self._supervisor.stdout is not None
        self.pid = int(self._supervisor.stdout.readline())
        return self._supervisor

    def _send_signal(self, signal_number: signal.Signals) -> None:
        if self._supervisor is not None and self._supervisor.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def _read_log(self) -> str:
        return self._log_path.read_text(encoding="utf-8", errors="replace")

    def _build_error(self, summary: str) -> BrokerError:
        lines = [line for line in self._read_log().splitlines() if not line.startswith("\t")]
        causes = [line for line in lines if "Exception" in line] or lines or ["the log is empty"]
        return BrokerError(f"the local broker {summary}: {causes[-1]}")


def _escape_property(value: str) -> str:
    """Escape `value` for a Java properties file: Latin-1, with UTF-16 escapes."""
    units = memoryview(value.encode("utf-16")).cast("H")[1:]
    return "".join(chr(unit) if unit in _UNESCAPED else f"\\u{unit:04x}" for unit in units)
