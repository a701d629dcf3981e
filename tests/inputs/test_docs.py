"""Runs the examples in the user docs on inputs."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from tests.support.formats import FORMATS, read_lines
from tests.support.kafka import produce, wait_until
from yoda_stream.inputs.records.catalog import CatalogReader
from yoda_stream.inputs.records.events import EventReader
from yoda_stream.settings import load_settings
from yoda_stream.worker.web import openapi

ROOT = Path(__file__).parents[2]


def find_code_blocks(page, language):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    blocks = re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert blocks
    return blocks


def parse_commands(page):
    """Return each command's words. A line that is indented continues the one before."""
    text = "".join(find_code_blocks(page, "sh")).replace("\n ", " ")
    return list(map(shlex.split, text.splitlines()))


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    shutil.copy(FORMATS / "events/segment.jsonl", tmp_path)
    shutil.copy(FORMATS / "catalog/google-merchant.xml", tmp_path)
    shutil.copy(FORMATS / "events/canonical.csv", tmp_path / "clicks.csv")
    shutil.copy(FORMATS / "catalog/canonical.csv", tmp_path / "products.csv")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("page", ["inputs", "rules"])
def test_settings_are_valid(page, save):
    for block in find_code_blocks(page, "toml"):
        settings = load_settings(save(block))
        assert settings != load_settings()
        assert EventReader(settings.inputs) and CatalogReader(settings.inputs)


def test_documented_responses_match_openapi_schemas():
    description = openapi.build_openapi_document()
    names = "Answer", "Explanation", "Receipt", "Error"
    for name, block in zip(names, find_code_blocks("read-api", "json"), strict=True):
        schema = description | {"$ref": f"#/components/schemas/{name}"}
        jsonschema.validate(json.loads(block), schema)


def test_python_page_examples_run(working_directory, command, capsys):
    version, replayed = (command(*words[1:]) for words in parse_commands("python"))
    assert {json.loads(line)["model"] for line in replayed.splitlines()} == {version.strip()}
    exec(*find_code_blocks("python", "python"), {})
    titles, response, metrics = capsys.readouterr().out.splitlines()
    assert "Electric" in titles
    assert "'reason'" in response and "1042" not in response
    assert "mean=" in metrics


@pytest.mark.kafka
def test_first_list_tutorial_runs(working_directory, yoda, workers, broker, namespace, shop_topic):
    (config := working_directory / "yoda.toml").write_text(*find_code_blocks("first-list", "toml"))
    for block in find_code_blocks("first-list", "python"):
        script = block.replace("127.0.0.1:9092", broker.address).replace("yoda.", f"{namespace}.")
        (working_directory / block.split()[1]).write_text(script)
    produce(
        broker.address,
        tracker := shop_topic(),
        [(None, v) for v in read_lines("events/segment.jsonl")],
    )
    *setup, start, producer, consumer, get, check_topic = parse_commands("first-list")

    printed = [yoda(*words[1:]) for words in setup]
    assert printed[0].startswith(*find_code_blocks("first-list", "text"))
    assert "warning" not in "".join(printed)
    assert start == ["yoda-stream", "worker"]
    worker = workers.start("--config", config, web__accept_events=True)

    subprocess.run([sys.executable, producer[1]], check=True)
    with (output := working_directory / "output").open("w") as file:
        consuming = subprocess.Popen([sys.executable, consumer[1]], stdout=file)
    try:
        wait_until(lambda: output.read_text().endswith("\n"))
    finally:
        consuming.kill()
        consuming.wait()

    def run_curl(words):
        words = [word.replace("http://127.0.0.1:6066", worker.url) for word in words]
        return json.loads(subprocess.check_output([*words, "--noproxy", "*", "--fail"]))

    response = run_curl(get)
    assert response["model"] in printed[-1]
    assert output.read_text() == f"visitor-1 {[item['title'] for item in response['items']]}\n"
    assert "13 accepted" in yoda(*check_topic[1:-1], tracker)

    home, cart, ranking, receipt = map(run_curl, parse_commands("read-api"))
    assert {item["item_id"] for item in ranking["items"]} == {"MUG-BLU", "1042", "007"}
    assert (len(home["items"]), cart["trigger"]) == (4, "1042")
    assert receipt == json.loads(find_code_blocks("read-api", "json")[2])
