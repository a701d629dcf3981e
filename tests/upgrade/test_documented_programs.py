"""The code blocks of the release's user docs, run as its readers wrote them down."""

import json
import shlex
import shutil
import subprocess
import sys

import pytest

import yoda_stream
from tests.support.kafka import create_topic, produce, wait_until
from tests.upgrade.recorded import RELEASE_DIRECTORY, read_json


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Change to a directory that holds the files which the docs name."""
    shutil.copytree(RELEASE_DIRECTORY / "docs", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def get_blocks(page, language):
    return read_json("docs/code-blocks.json")[page][language]


def get_commands(page, program):
    """Return the arguments of each call of `program` on `page`. Indented lines are continued."""
    lines = "".join(get_blocks(page, "sh")).replace("\n ", " ").splitlines()
    commands = [shlex.split(line, comments=True) for line in lines]
    return [words[1:] for words in commands if words[:1] == [program]]


def run_curl(arguments, worker):
    arguments = [word.replace("http://127.0.0.1:6066", worker.url) for word in arguments]
    return json.loads(subprocess.check_output(["curl", *arguments, "--noproxy", "*", "--fail"]))


def read_first_line(script_path):
    """Run the endless script at `script_path` until it has printed a line, and return that."""
    with subprocess.Popen([sys.executable, script_path], stdout=subprocess.PIPE) as process:
        try:
            return process.stdout.readline().decode()
        finally:
            process.kill()


def test_python_page_commands_run(command):
    train, replay = get_commands("python", "yoda-stream")
    version = command(*train).strip()
    messages = [json.loads(line) for line in command(*replay).splitlines()]
    assert [message["model"] for message in messages] == [version] * 13
    assert {len(message["items"]) for message in messages} <= {1, 2, 3, 4, 5}


def test_python_page_program_runs(capsys):
    exec(*get_blocks("python", "python"), {})
    titles, response, metrics = capsys.readouterr().out.splitlines()
    assert "Electric" in titles
    assert "'reason'" in response
    assert "'item_id': '1042', 'score'" not in response
    assert "mean=" in metrics


def test_python_page_methods_keep_their_keywords():
    settings = yoda_stream.load_settings(model__algorithm="rules")
    recommender = yoda_stream.train(events="clicks.csv", catalog="products.csv", settings=settings)
    click = yoda_stream.Click(session_id="s1", item_id="007", ts=1_741_078_800_000)
    assert [message["trigger"] for message in recommender.feed_many(events=[click])] == ["007"]
    item = yoda_stream.Item(item_id="1042", available=False, group_id=None, attributes={})
    recommender.update_catalog(items=[item], deleted=["FLT-100"])
    page = {"on_screen": ["007"], "basket": [], "viewed": ["DRIP-04"]}
    response = recommender.recommend("s1", placement="product", top=3, explain=False, **page)
    item_ids = {item["item_id"] for item in response["items"]}
    assert len(item_ids - {"007", "1042", "FLT-100"}) == 3
    with pytest.raises(yoda_stream.YodaError):
        yoda_stream.load(path="missing.yoda")


def test_rules_page_settings_still_apply(working_directory):
    config_path = working_directory / "rules.toml"
    config_path.write_text(*get_blocks("rules", "toml"))
    settings = yoda_stream.load_settings(config_path)
    recommender = yoda_stream.train("clicks.csv", "products.csv", settings)
    alternatives = recommender.recommend(placement="alternatives", on_screen=["007"])
    assert [item["title"] for item in alternatives["items"]] == ["Electric grinder"]
    assert len(recommender.recommend(placement="cart", basket=["007"])["items"]) == 4


@pytest.mark.kafka
def test_readme_commands_lead_to_a_list(yoda, workers, broker, namespace):
    evaluate, _, import_history, compact, start_worker = get_commands("README", "yoda-stream")
    assert "popular" in yoda(*evaluate)
    yoda(*import_history)
    compaction_output = yoda(*compact)
    worker = workers.start(*start_worker[1:])
    click, example = map(json.loads, get_blocks("README", "json"))
    produce(broker.address, f"{namespace}.clicks", [(None, click)])
    wait_until(lambda: worker.get_metric("yoda_lists_total"))
    response = json.loads(worker.get("/v1/sessions/s1/recommendations")[1])
    assert response.keys() >= example.keys() - {"seq"}
    assert response["items"][0].keys() >= example["items"][0].keys()
    assert response["model"] in compaction_output


@pytest.mark.kafka
def test_first_list_and_read_api_pages_run(working_directory, yoda, workers, broker, namespace):
    config_path = working_directory / "yoda.toml"
    config_path.write_text(*get_blocks("first-list", "toml"))
    *setup_commands, start_worker, check_topic = get_commands("first-list", "yoda-stream")
    outputs = [yoda(*arguments) for arguments in setup_commands]
    assert outputs[0].startswith(*get_blocks("first-list", "text"))
    worker = workers.start(*start_worker[1:], "--config", config_path, web__accept_events=True)

    for name, source in zip(
        ["producer.py", "consumer.py"], get_blocks("first-list", "python"), strict=True
    ):
        script = source.replace("127.0.0.1:9092", broker.address).replace("yoda.", f"{namespace}.")
        (working_directory / name).write_text(script)
    subprocess.run([sys.executable, "producer.py"], check=True)
    consumer_line = read_first_line("consumer.py")
    response = run_curl(*get_commands("first-list", "curl"), worker)
    assert response["model"] in outputs[-1]
    assert consumer_line == f"visitor-1 {[item['title'] for item in response['items']]}\n"

    tracker_topic = f"{namespace}-segment-events"
    create_topic(broker.address, tracker_topic)
    events = (working_directory / "segment.jsonl").read_bytes().splitlines()
    produce(broker.address, tracker_topic, [(None, event) for event in events])
    assert "13 accepted" in yoda(*check_topic[:-1], tracker_topic)

    home, cart, receipt = (run_curl(words, worker) for words in get_commands("read-api", "curl"))
    example_list, _, example_receipt, _ = map(json.loads, get_blocks("read-api", "json"))
    assert home.keys() >= example_list.keys()
    assert len(home["items"]) == 4
    assert cart["trigger"] == "1042"
    assert all("reason" in item for item in cart["items"])
    assert receipt.items() >= example_receipt.items()
