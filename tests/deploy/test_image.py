"""The Dockerfile's own commands, run without Docker, with its paths relocated under one root."""

import contextlib
import json
import os
import re
import shlex
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from llvmlite import binding
from numba.core.codegen import get_host_cpu_features

from tests.support.kafka import wait_until
from tests.support.tools import DEPLOY, ROOT, run_tool, start_tool
from tests.support.worker import http_get
from yoda_stream.demo.broker import find_free_port
from yoda_stream.kernels.jit import _get_cache_directory

pytestmark = [pytest.mark.extra, pytest.mark.kafka, pytest.mark.timeout(900)]

WRITABLE_DIRECTORIES = re.compile(r"(?<![\w/])(?=/(?:src|opt/yoda|var/cache/yoda|etc/yoda)\b)")
VARIABLE = re.compile(r"\$(\w+)")


class Image:
    def __init__(self, root, **arguments):
        self._root = root
        self._arguments = arguments
        self.variables = {"PATH": f"{Path(sys.base_prefix, 'bin')}:{os.defpath}"}
        for line in (
            self.relocate_paths((DEPLOY / "Dockerfile").read_text()).replace("\\\n", "").split("\n")
        ):
            if line and not line.startswith("#"):
                self._run_instruction(*line.split(" ", 1))

    def relocate_paths(self, text):
        return WRITABLE_DIRECTORIES.sub(str(self._root), text)

    def resolve_path(self, name):
        return Path(self.relocate_paths(name))

    def _run_instruction(self, instruction, rest):
        match instruction:
            case "ARG":
                self._arguments.setdefault(*shlex.split(rest)[0].split("="))
            case "ENV":
                known = self._arguments | self.variables
                for name, value in (pair.split("=") for pair in shlex.split(rest)):
                    self.variables[name] = VARIABLE.sub(lambda matches: known[matches[1]], value)
            case "WORKDIR":
                self.working_directory = Path(rest)
                self.working_directory.mkdir(parents=True, exist_ok=True)
            case "COPY" if not rest.startswith("--from"):
                *sources, target = rest.split()
                for source in sources:
                    self._copy_files(source, self.working_directory / target)
            case "RUN":
                run_tool(
                    "sh",
                    "-c",
                    rest,
                    cwd=self.working_directory,
                    env=os.environ | self._build_variables,
                )
            case "USER":
                self.user = rest
            case "ENTRYPOINT":
                self.entry_point = json.loads(rest)
            case _:
                assert instruction in ("FROM", "COPY", "VOLUME", "EXPOSE", "CMD")

    @property
    def _build_variables(self):
        return {"PYTHONPATH": "", **self.variables}

    def _copy_files(self, name, target):
        assert f"!{name}" in (ROOT / ".dockerignore").read_text().split()
        if (source := ROOT / name).is_dir():
            shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            target = target / source.name if target.is_dir() else target
            target.write_text(self.relocate_paths(source.read_text()))

    def start(self, command, variables, writable, log):
        """As the image's user, who has no name, and with no directory to write but one."""
        writable.mkdir(exist_ok=True)
        box = ["--ro-bind", "/", "/", "--dev", "/dev", "--remount-ro", "/dev", "--proc", "/proc"]
        box += [
            "--bind",
            writable,
            self.working_directory,
            "--chdir",
            self.working_directory,
            "--die-with-parent",
        ]
        box += ["--unshare-user", "--uid", self.user, "--gid", self.user, "--unshare-pid"]
        options = {"env": variables, "stdout": log, "stderr": subprocess.STDOUT}
        return start_tool("bwrap", *box, *command, **options)


@pytest.fixture
def image(tmp_path):
    """Built for this processor and from the kernels that the tests share, to save compiling."""
    root = tmp_path / "image"
    shutil.copytree(_get_cache_directory(), root / "opt/yoda/kernels/yoda_stream")
    yield Image(root, CPU=binding.get_host_cpu_name(), CPU_FEATURES=get_host_cpu_features())
    shutil.rmtree(root)


def container(manifest):
    deployment = next(yaml.safe_load_all((DEPLOY / "kubernetes" / manifest).read_text()))
    return deployment["spec"]["template"]["spec"]["containers"][0]


def kernels(directory):
    paths = list(directory.rglob("*.pickle"))
    assert paths, f"no kernel is cached in {directory}"
    return {path.relative_to(directory): path.stat().st_size for path in paths}


def test_image_serves_on_a_read_only_file_system_without_compiling(image, kafka_settings, tmp_path):
    installed = image.resolve_path("/opt/yoda")
    assert all(path.stat().st_mode & stat.S_IROTH for path in installed.rglob("*"))
    shutil.copytree(DEPLOY / "kubernetes", image.resolve_path("/etc/yoda"))
    worker = container("worker.yml")
    compaction = container("compaction.yml")
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    ports = {name: find_free_port() for name in ("worker", "compaction", "bare")}
    variables = image.variables | {
        "YODA_WEB__HOST": "127.0.0.1",
        "YODA_CONFIG": image.relocate_paths(worker["env"][0]["value"]),
        "YODA_BROKER": kafka_settings.broker,
        "YODA_NAMESPACE": kafka_settings.namespace,
        "YODA_KAFKA__PARTITIONS": "2",
        "YODA_WEB__PORT": str(ports["worker"]),
        "YODA_COMPACTION__METRICS_PORT": str(ports["compaction"]),
    }
    log = tmp_path / "log"
    processes = []

    def start_process(name, arguments, program=image.entry_point, variables=variables):
        file = stack.enter_context(log.open("ab"))
        starting = image.start([*program, *arguments], variables, tmp_path / name, file)
        processes.append(stack.enter_context(starting))

    def wait_for(what, condition):
        def is_met():
            assert all(process.poll() is None for process in processes), log.read_text()
            return condition()

        wait_until(is_met, 180, what)

    def request_path(name, path):
        return http_get(f"http://127.0.0.1:{ports[name]}{path}")

    with contextlib.ExitStack() as stack:
        start_process("worker", worker["args"])
        start_process("shop", [*services["shop"]["command"][:-1], kafka_settings.namespace])
        wait_for("the shop's history", lambda: ".history: " in log.read_text())
        start_process("compaction", compaction["args"])
        hits_pattern = re.compile(r'yoda_hits_total{version="\d+T\S+"} [1-9]')
        wait_for(
            "hits of a trained model",
            lambda: hits_pattern.search(request_path("worker", "/metrics")[1]),
        )
        for spec in (worker, compaction):
            paths = [probe["httpGet"]["path"] for key, probe in spec.items() if "Probe" in key]
            assert {request_path(spec["name"], path)[0] for path in paths} == {200}
        assert request_path("worker", "/console/main.js")[0] == 200
        _, program, flag, check = services["worker-1"]["healthcheck"]["test"]
        run_tool(installed / "bin" / program, flag, check.replace("6066", str(ports["worker"])))

        # The package needs none of the image's help: `cache_dir` alone tells it where to write.
        shutil.copytree(installed / "kernels", tmp_path / "bare/kernels")
        own = {name: text for name, text in variables.items() if re.match("YODA_|NUMBA_CPU", name)}
        program = [installed / "bin/yoda-stream"]
        start_process(
            "bare", ["worker", "--web-port", ports["bare"]], program, own | {"HOME": "/none"}
        )
        wait_for("the bare package", lambda: request_path("bare", "/readyz")[0] == 200)

    assert '"level":"error"' not in log.read_text()
    for name in ports:
        assert kernels(tmp_path / name / "kernels") == kernels(installed / "kernels")
