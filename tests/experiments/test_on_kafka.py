"""Experiments on a real broker, against a count that shares no code with the product."""

import asyncio
import json
import random

import confluent_kafka
import pytest
from confluent_kafka import admin

from tests.support.experiments import (
    assign_by_formula,
    run_experiments_job,
    start_experiments,
    write_history,
)
from tests.support.kafka import produce, read_latest_values, wait_until
from yoda_stream.common.clock import DAY_MS, get_epoch_ms
from yoda_stream.domain.types import Click, Item
from yoda_stream.errors import InputError
from yoda_stream.kafka.admin.topics import ensure_topics
from yoda_stream.settings import load_settings
from yoda_stream.training import experiments_job

pytestmark = pytest.mark.kafka

CATALOG_CENTS = {f"p{number}": 199 + 250 * number for number in range(20)}
CATALOG = [Item(key, attributes={"price": cents / 100}) for key, cents in CATALOG_CENTS.items()]
TRIAL = {"trial": {"arms": {"control": {}, "treatment": {}}}}
SETTINGS_FILE = """
[experiments.trial.arms]
control = {{ weight = {} }}
treatment = {{ weight = {}, rules = {{ block_items = ["p0"] }} }}
old_system = {{ weight = {}, holdout = true }}
"""


def generate_clicks(rng, count):
    """Return clicks of 300 visitors with three sessions each; a tenth are sent twice."""
    now_ms = get_epoch_ms()
    clicks = []
    for _ in range(count):
        visitor = rng.randrange(300)
        click = {
            "session_id": f"s{visitor}-{rng.randrange(3)}",
            "visitor_id": f"v{visitor}",
            "event_id": f"e{rng.getrandbits(64)}",
            "item_id": rng.choice(list(CATALOG_CENTS)),
            "ts": now_ms,
            "type": rng.choices(["view", "cart", "purchase"], [8, 1, 1])[0],
            "consent": visitor % 10 != 0,
        }
        if click["type"] == "purchase" and rng.random() < 0.5:
            click |= {"price": rng.randrange(100_000) / 100, "quantity": rng.randint(1, 3)}
        clicks += [click] * rng.choices([1, 2], [9, 1])[0]
    return clicks


def count_arms(clicks, weights):
    arms = [{"visitors": set(), "buyers": set(), "cents": 0} for _ in weights]
    for click in {click["event_id"]: click for click in clicks if click["consent"]}.values():
        arm = arms[assign_by_formula("trial", weights, click["visitor_id"])]
        arm["visitors"].add(click["visitor_id"])
        if click["type"] == "purchase":
            arm["buyers"].add(click["visitor_id"])
            cents = (
                round(click["price"] * 100) if "price" in click else CATALOG_CENTS[click["item_id"]]
            )
            arm["cents"] += cents * click.get("quantity", 1)
    return [(len(arm["visitors"]), len(arm["buyers"]), arm["cents"] / 100) for arm in arms]


def fetch_report(yoda, *flags, **settings):
    return json.loads(yoda("experiments", "report", "trial", "--json", *flags, **settings))


def get_totals(report):
    return [(arm["visitors"], arm["buyers"], arm["revenue"]) for arm in report["arms"]]


def sum_totals(report):
    return tuple(map(sum, zip(*get_totals(report), strict=True)))


def expire_history(stream):
    client = admin.AdminClient({"bootstrap.servers": stream.settings.broker})
    end = confluent_kafka.OFFSET_END
    partitions = [confluent_kafka.TopicPartition(stream.names.history, n, end) for n in range(2)]
    for future in client.delete_records(partitions).values():
        future.result(60)


def test_totals_are_exact_through_kills_a_rebalance_and_a_change_of_weights(
    stream, workers, yoda, tmp_path
):
    rng = random.Random(0)
    stream.upsert_items(CATALOG)
    config = tmp_path / "yoda.toml"
    config.write_text(SETTINGS_FILE.format(45, 45, 10))
    workers.settings |= {"sessions__max_live": 200, "worker__session_timeout_s": 6}
    sent = []

    def send_clicks():
        clicks = generate_clicks(rng, 700)
        stream.send_clicks(clicks, config=None)  # Half of them must be forwarded.
        sent.extend(clicks)

    def count_phases(state):
        return yoda("experiments", "list").count(state)

    first = workers.start("--config", config)
    send_clicks()
    second = workers.start("--config", config)
    send_clicks()
    first.kill()
    run_experiments_job(stream.settings)
    send_clicks()
    stream.wait_committed()
    send_clicks()
    second.kill()
    workers.start("--config", config)
    send_clicks()
    stream.wait_committed()
    expected = count_arms(sent, [45, 45, 10])
    assert get_totals(fetch_report(yoda)) == expected

    config.write_text(SETTINGS_FILE.format(10, 80, 10))
    wait_until(lambda: count_phases("stopped") == 1, what="the change of weights")
    sent.clear()
    send_clicks()
    stream.wait_committed()
    config.write_text("")
    wait_until(lambda: count_phases("running") == 0, what="the stop")
    stream.send_clicks(generate_clicks(rng, 100))
    stream.wait_committed()
    report = fetch_report(yoda)
    assert get_totals(report) == count_arms(sent, [10, 80, 10])
    assert "phase 2 alone" in report["warnings"][0]
    assert get_totals(fetch_report(yoda, "--phase", 1)) == expected


def test_outcomes_outlast_history_until_erased_or_expired(stream, yoda, monkeypatch):
    settings = stream.settings
    stream.upsert_items(CATALOG[:1])
    start_experiments(settings, TRIAL)
    now_ms = get_epoch_ms()
    purchases = [
        Click(f"s{n}", "p0", now_ms, "purchase", user_id=f"u{n}", price=10**n) for n in range(4)
    ]
    write_history(settings, [*purchases, Click("s4", "p0", now_ms, list_id="home." + "0" * 16)])
    (placement,) = json.loads(yoda("experiments", "attribution", "--json"))["placements"]
    assert (placement["placement"], placement["clicks"]) == ("home", 1)
    assert "All orders: 4, with revenue 1,111.00" in yoda("experiments", "attribution")
    run_experiments_job(settings)
    expire_history(stream)
    assert sum_totals(fetch_report(yoda)) == (5, 4, 1111)

    (exported,) = map(json.loads, yoda("export", "--user", "u1").splitlines())
    assert (exported["store"], exported["session_id"]) == ("outcomes", "s1")
    assert "nothing stored" not in yoda("forget", "--user", "u1", "--session", "s2")
    assert not yoda("export", "--user", "u1").strip()
    assert sum_totals(fetch_report(yoda)) == (3, 2, 1001)
    stored = read_latest_values(settings.broker, stream.names.outcomes).values()
    assert {json.loads(value)["session_id"] for value in stored} == {"s0", "s3", "s4"}

    start_experiments(settings, {})
    monkeypatch.setattr(experiments_job, "get_epoch_ms", lambda: now_ms + 91 * DAY_MS)
    run_experiments_job(settings)
    assert not read_latest_values(settings.broker, stream.names.outcomes)
    report = fetch_report(yoda)
    assert sum_totals(report) == (3, 2, 1001)
    assert "expired" in report["warnings"][0]
    with pytest.raises(InputError, match=r"'tril'.*: trial"):
        yoda("experiments", "report", "tril")


def test_an_erasure_that_races_with_storing_is_completed(stream):
    start_experiments(stream.settings, TRIAL)
    write_history(stream.settings, [Click(key, "p0", get_epoch_ms()) for key in ("gone", "kept")])
    run_experiments_job(stream.settings)
    address = stream.settings.broker
    keys = read_latest_values(address, stream.names.history)
    produce(address, stream.names.history, [(key, None) for key in keys if key.startswith(b"gone")])
    run_experiments_job(stream.settings)
    (value,) = read_latest_values(address, stream.names.outcomes).values()
    assert json.loads(value)["session_id"] == "kept"


def test_an_installation_that_may_not_create_the_outcomes_topic_keeps_working(
    secured, command, namespace
):
    plan = command("topics", "plan", "--principal", "User:yoda", kafka__replication=1)
    secured.apply_plan("\n".join(line for line in plan.splitlines() if ".outcomes" not in line))
    login = secured.get_login_settings("PLAIN")
    settings = load_settings(namespace=namespace, **login)
    assert asyncio.run(ensure_topics(settings)) == 2
    start_experiments(settings, {"trial": {"arms": {"live": {}, "old": {"model": "typo"}}}})
    run_experiments_job(settings)
    assert f"{namespace}.outcomes does not exist, so the results" in command("doctor", **login)
    model_warning, topic_warning = fetch_report(command, **login)["warnings"]
    assert "the model typo, which is not published" in model_warning
    assert "topics plan" in topic_warning
    assert "the last copy goes by" in command("forget", "--user", "nobody", **login)
