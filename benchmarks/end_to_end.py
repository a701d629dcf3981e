"""Diginetica through real Kafka: import, compact, publish the test rows, read the lists."""

import json
import subprocess

import polars as pl

from benchmarks.harness import Measurement, Options, main
from benchmarks.rig import YODA_STREAM, open_deployment
from tests.support.kafka import produce
from tests.support.stream import without_seq
from yoda_stream.demo.broker import LocalBroker

PROTOCOL = ("--top", "20", "--exclude", "none")


def run_command(command: list[str]) -> bytes:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def run_benchmark(options: Options) -> list[Measurement]:
    if options.data is None:
        return []
    events = pl.read_parquet(options.data / "diginetica/events.parquet")
    catalog = options.data / "diginetica/items.parquet"
    train, test = (events.filter(split=name).drop("split") for name in ("train", "test"))
    with LocalBroker() as broker, open_deployment(broker) as deployment:
        directory = deployment.stream.settings.cache_dir
        train.write_parquet(directory / "train.parquet")
        test.write_parquet(directory / "test.parquet")
        run_command(
            deployment.build_command("import", directory / "train.parquet", "--catalog", catalog)
        )
        run_command(deployment.build_command("compact", "--once"))
        deployment.workers.start(*PROTOCOL, compaction__trends=False)
        # librdkafka at its defaults, so most clicks are forwarded to their home.
        clicks = [(row["session_id"], row) for row in test.iter_rows(named=True)]
        produce(broker.address, deployment.stream.names.clicks, clicks)
        served = deployment.stream.read_lists(len(test))
        model = directory / "exported.model"
        run_command(
            deployment.build_command("models", "export", served[0]["model"], "--out", model)
        )
        files = directory / "test.parquet", "--model", model, "--catalog", catalog
        lines = run_command([*YODA_STREAM, "replay", *map(str, files), *PROTOCOL])
    replayed = {
        (message["session_id"], message["ts"]): message
        for message in map(json.loads, lines.splitlines())
    }
    mismatch_count = abs(len(served) - len(replayed)) + sum(
        without_seq(message) != without_seq(replayed[message["session_id"], message["ts"]])
        for message in served
    )
    ranks = compute_reciprocal_ranks(served)
    return [
        Measurement(
            "Diginetica through Kafka: lists unlike replay's", mismatch_count, "", at_most=0
        ),
        Measurement("Its lists", len(served), "lists"),
        Measurement("Its test cases", len(ranks), "cases"),
        Measurement("HR@20", 100 * sum(map(bool, ranks)) / len(ranks), "%", at_least=56),
        Measurement("MRR@20", 100 * sum(ranks) / len(ranks), "%", at_least=20),
    ]


def compute_reciprocal_ranks(lists: list[dict]) -> list[float]:
    """Score each list by its session's next click."""
    last_lists: dict[str, list[str]] = {}
    ranks = []
    for message in lists:
        session_id = message["session_id"]
        clicked = message["trigger"]
        if session_id in last_lists:
            items = last_lists[session_id]
            ranks.append(1 / (items.index(clicked) + 1) if clicked in items else 0)
        last_lists[session_id] = [item["item_id"] for item in message["items"]]
    return ranks


if __name__ == "__main__":
    main(run_benchmark)
