"""`batch`: lists for many people and for every item, written to a file."""

from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from benchmarks.harness import (
    Measurement,
    Options,
    main,
    measure_command_seconds,
    measure_cpu_seconds,
)
from benchmarks.rig import get_shop, get_shop_model, open_deployment
from yoda_stream.common.table_files import write_table
from yoda_stream.demo.broker import LocalBroker
from yoda_stream.engine.batch_lists import build_person_lists, select_people
from yoda_stream.engine.engine import Engine
from yoda_stream.engine.profiles.tracker import ProfileMode
from yoda_stream.engine.requests import RecommendRequest
from yoda_stream.models.serialization import save_model
from yoda_stream.settings import Settings

_SESSIONS_PER_USER = 3
_TARGET_USERS_PER_S = 10_000


def _generate_history(user_count: int) -> pl.DataFrame:
    user_id = (pl.col("session_id").rank("dense") % user_count).cast(pl.String)
    clicks = get_shop().generate_history(_SESSIONS_PER_USER * user_count, seed=1)
    return clicks.with_columns(user_id=user_id, visitor_id=user_id)


def _measure_listing(directory: Path, user_count: int) -> Measurement:
    """Time the lists and their file, once profiles are loaded."""
    engine = Engine(Settings(), get_shop_model(), durable=False)
    engine.profiles.enable_mode(ProfileMode.LOCAL)
    engine.profiles.add_history(_generate_history(user_count))

    def write_lists() -> None:
        people, _ = select_people(engine, None)
        chunks = build_person_lists(engine, people, RecommendRequest(placement="home"), [])
        write_table(chunks, directory / "lists.csv")

    return Measurement(
        f"`batch`, listing and writing for {user_count:,} users",
        user_count / measure_cpu_seconds(write_lists, repeats=2),
        "users/s of CPU",
        at_least=_TARGET_USERS_PER_S,
    )


def _measure_commands(directory: Path, user_count: int) -> list[Measurement]:
    """Time the whole command, from its start to the written file, offline and from Kafka."""
    clicks = _generate_history(user_count)
    clicks.write_parquet(history := directory / "history.parquet")
    command = "batch", "--out", directory / "lists.csv"
    cpu_seconds = {
        f"a file of {len(clicks):,} events": measure_command_seconds(
            *command, "--model", directory / "model", "--history", history
        )
    }
    with LocalBroker() as broker, open_deployment(broker) as deployment:
        deployment.publish_shop()
        deployment.import_clicks(clicks)
        settings = deployment.stream.settings
        flags = "--broker", settings.broker, "--namespace", settings.namespace
        cpu_seconds["Kafka"] = measure_command_seconds(*command, *flags)
    listed_count = pl.read_csv(directory / "lists.csv")["user_id"].n_unique()
    assert listed_count == user_count, listed_count
    return [
        Measurement(
            f"`batch`, the whole command for {user_count:,} users, from {source}",
            user_count / cpu_s,
            "users/s of CPU",
            at_least=_TARGET_USERS_PER_S,
        )
        for source, cpu_s in cpu_seconds.items()
    ]


def run_benchmark(options: Options) -> list[Measurement]:
    with TemporaryDirectory() as name:
        directory = Path(name)
        save_model(get_shop_model(), directory / "model")
        arguments = "--model", directory / "model", "--out", directory / "similar.csv"
        items_s = measure_command_seconds("batch", "--placement", "similar", *arguments)
        item_count = len(get_shop_model().items.item_ids)
        return [
            Measurement(f"`batch`, `similar` for {item_count:,} items: CPU", items_s, "s"),
            _measure_listing(directory, 10_000),
            *_measure_commands(directory, 1_000_000 if options.full else 100_000),
        ]


if __name__ == "__main__":
    main(run_benchmark)
