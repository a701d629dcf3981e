"""Faults under load, and the check of what came out against `replay`."""

import collections
import itertools
import json
import operator
import random
import threading
import time
from dataclasses import dataclass

import confluent_kafka

from tests.support.kafka import read_latest_values, read_topic, wait_until
from tests.support.profiles import (
    SharedDevices,
    check_profiles,
    find_snapshot_seqs,
    import_events,
)
from tests.support.stream import (
    JAVA,
    StreamFixture,
    get_shop,
    keep_newest_lists,
    make_click,
    train_shop_model,
    without_seq,
)
from tests.support.worker import WorkerPool
from yoda_stream.engine.sessions.frames import decode_sessions, summarize_records
from yoda_stream.kafka.protocol.headers import IMPORT_HEADER
from yoda_stream.settings import load_settings

_METHODS_BY_FAULT = {
    "kill": "kill_worker",
    "terminate": "terminate_worker",
    "join": "add_worker",
    "leave": "remove_worker",
    "freeze": "freeze_worker",
}
WORKER_FAULTS = tuple(_METHODS_BY_FAULT)
FAULTS = (*WORKER_FAULTS, "restart_broker", "pause_broker")
SESSION_TIMEOUT_S = 3
REQUEST_TIMEOUT_S = 3
_PARTITIONS = 6
_CLIENTS = ("java", "librdkafka", "no key")
_HOUR_S = 3600
_EVENT_FIELDS = ("session_id", "ts", "item_id", "type")


class TrafficGenerator(threading.Thread):
    """Shoppers whose clicks come through every kind of client, some late and some twice.

    Some have a visitor id that spans several visits, with late orders, a backlog or a slow clock.
    Others return to one of `devices`.
    """

    def __init__(self, stream, seed, rate):
        super().__init__(daemon=True)
        self.clicks = []
        """Each one once."""
        self.record_count = 0
        """The records produced, with the intended duplicates."""
        self.visits = collections.defaultdict(list)
        """The times of each visit's clicks, by session id and visit."""
        self.backlog_ids = set()
        """Session ids whose visits may each reach history in several records."""
        self.late_view_ids = set()
        """Session ids with views so late that their lists may differ from `replay`'s."""
        self.late_order_ids = set()
        """Session ids whose earlier visits arrive too late to be in their profile."""
        self.returning_ids = set()
        """Session ids whose lists depend on when their snapshot arrives."""
        self._topic = stream.names.clicks
        self._rate = rate
        self._random = random.Random(seed)
        self._item_ids = [item.item_id for item in get_shop().build_catalog()]
        self.devices = SharedDevices(self._random, self._item_ids)
        config = {
            "bootstrap.servers": stream.settings.broker,
            "enable.idempotence": True,
            "message.timeout.ms": 0,
            "reconnect.backoff.max.ms": 500,
            "log_level": 2,
        }
        self._java = confluent_kafka.Producer(config | JAVA)
        self._librdkafka = confluent_kafka.Producer(config | {"sticky.partitioning.linger.ms": 0})
        self._stop_requested = threading.Event()

    def run(self):
        numbers = itertools.count()
        shoppers = [self._create_shopper(f"s{next(numbers)}") for _ in range(self._rate)]
        while not self._stop_requested.wait(0.05):
            for _ in range(self._rate // 20):
                index = self._random.randrange(len(shoppers))
                if next(shoppers[index], None) is None:
                    shoppers[index] = self._create_shopper(f"s{next(numbers)}")

    def stop_traffic(self):
        self._stop_requested.set()
        self.join()
        assert self._java.flush(120) == self._librdkafka.flush(120) == 0

    def _create_shopper(self, session_id):
        weights = {
            self._browse_items: 13,
            self._return_to_shared_device: 4,
            self._send_late_orders: 1,
            self._send_backlog: 1,
            self._browse_with_slow_clock: 1,
        }
        (behavior,) = self._random.choices(list(weights), list(weights.values()))
        return behavior(session_id)

    def _send_late_orders(self, session_id):
        """One keyed producer makes every line arrive after the live click."""
        self.late_order_ids.add(session_id)
        yield self._send_new_click(session_id, 2, 2 * _HOUR_S, "java")
        for visit in (1, 0):
            for _ in range(5):
                event = self._send_new_click(session_id, visit, visit * _HOUR_S, "java", "purchase")
            yield event

    def _send_backlog(self, session_id):
        """Send two hours of visits at once, so that forwards arrive after later visits began."""
        self.backlog_ids.add(session_id)
        self.late_view_ids.add(session_id)
        steps = [(0, "view"), (20, "cart"), *[(40, "purchase")] * 5]
        for visit, (second, kind) in itertools.product(range(3), steps):
            event = self._send_new_click(
                session_id, visit, visit * _HOUR_S + second, "no key", kind
            )
        yield event

    def _browse_with_slow_clock(self, session_id):
        self.late_view_ids.add(session_id)
        yield self._send_new_click(session_id, 1, _HOUR_S, "java", "cart")
        for second in range(6):
            yield self._send_new_click(session_id, 0, second, "java")

    def _return_to_shared_device(self, session_id):
        self.returning_ids.add(session_id)
        client = self._random.choice(_CLIENTS[:2])
        for second, identity in enumerate(self.devices.draw_identities()):
            yield self._send_new_click(session_id, 0, second, client, **identity)

    def _send_new_click(self, session_id, visit, second, client, kind="view", **fields):
        item_id = self._random.choice(self._item_ids)
        event = make_click(session_id, item_id, second, type=kind, **fields)
        self.clicks.append(event)
        if event.get("consent", True):
            self.visits[session_id, visit].append(event["ts"])
        self._produce_click(event, client)
        return event

    def _browse_items(self, session_id):
        rng = self._random
        # Which visit a click belongs to depends on the order of arrival, so these keep to theirs.
        is_returning = rng.random() < 0.2
        if is_returning:
            self.returning_ids.add(session_id)
        client = rng.choice(_CLIENTS[:2])
        for visit, step in itertools.product(
            range(2 if is_returning else 1), range(rng.randint(1, 12))
        ):
            is_late = not is_returning and rng.random() < 0.1
            # A visit is shorter than MIN_SKEW_MS, so reordering never looks like a slow clock.
            second = _HOUR_S * visit + 100 + (-1 - step if is_late else 3 * step)
            event = make_click(session_id, rng.choice(self._item_ids), second, type="view")
            if rng.random() < 0.5:
                event["event_id"] = f"{session_id}-{second}"
            self.clicks.append(event)
            self.visits[session_id, visit].append(event["ts"])
            is_duplicated = "event_id" in event and not is_returning and rng.random() < 0.1
            for _ in range(2 if is_duplicated else 1):
                self._produce_click(event, client if is_returning else rng.choice(_CLIENTS))
            yield event

    def _produce_click(self, event, client):
        producer = self._java if client == "java" else self._librdkafka
        key = None if client == "no key" else event["session_id"]
        producer.produce(self._topic, json.dumps(event), key)
        producer.poll(0)
        self.record_count += 1


class FaultInjector:
    """Each fault ends once lists flow again, whether or not the group has settled."""

    def __init__(self, workers, broker, seed, program):
        self.live = []
        self.slowest_exit_s = 0
        self._workers = workers
        self._broker = broker
        self._program = program
        self._random = random.Random(seed)

    def inject_fault(self, fault):
        time.sleep(self._random.random())  # Somewhere between two commits.
        getattr(self, _METHODS_BY_FAULT.get(fault, fault))()
        before = self._count_lists()
        wait_until(lambda: self._count_lists() > before, 180, f"lists after {fault}")

    def add_worker(self):
        if len(self.live) == 3:
            self.remove_worker()
        worker = self._workers.start("--exclude", "seen", ready=False, program=self._program)
        self.live.append(worker)
        wait_until(lambda: self._has_joined(worker), 240, "a worker to join")

    def remove_worker(self):
        if len(self.live) == 1:
            self.add_worker()
        self._stop_worker(self._remove_one())

    def kill_worker(self):
        self._remove_one().kill()
        self.add_worker()

    def terminate_worker(self):
        self._stop_worker(self._remove_one())
        self.add_worker()

    def freeze_worker(self):
        if len(self.live) == 1:
            self.add_worker()
        frozen = self._remove_one()
        frozen.freeze()
        wait_until(self._serves_all_partitions, 180, "the others to take over")
        frozen.resume()
        self.live.append(frozen)

    def restart_broker(self):
        self._broker.restart(kill=self._random.random() < 0.5)

    def pause_broker(self):
        self._broker.pause()
        time.sleep(2 * REQUEST_TIMEOUT_S)
        self._broker.resume()

    def stop_all(self):
        while self.live:
            self._stop_worker(self.live.pop())

    def has_loaded_profiles(self):
        counts = (worker.get_metric("yoda_profile_partitions_loaded") for worker in self.live)
        return sum(counts) == _PARTITIONS

    def _remove_one(self):
        return self.live.pop(self._random.randrange(len(self.live)))

    def _stop_worker(self, worker):
        started = time.monotonic()
        assert worker.stop() == 0, worker.output
        self.slowest_exit_s = max(self.slowest_exit_s, time.monotonic() - started)

    def _has_joined(self, worker):
        self._check_alive()
        return worker.find_log_records("partitions assigned")

    def _serves_all_partitions(self):
        self._check_alive()
        samples = (sample for worker in self.live for sample in worker.scrape_samples())
        return sum(sample.name == "yoda_consumer_lag" for sample in samples) == _PARTITIONS

    def _count_lists(self):
        self._check_alive()
        return sum(worker.get_metric("yoda_latency_seconds_count") for worker in self.live)

    def _check_alive(self):
        for worker in self.live:
            assert worker.process.poll() is None, f"a worker died by itself:\n{worker.output}"


@dataclass(frozen=True)
class FaultRunResult:
    n_events: int
    n_repeated_lists: int
    slowest_exit_s: float
    errors: dict[str, int]
    """How many sessions or lists broke each guarantee."""


def run_faults(broker, directory, faults, seed, rate=300, program=("yoda_stream",)):
    flags = {
        "broker": broker.address,
        "namespace": f"faults-{random.getrandbits(32):x}",
        "kafka__partitions": _PARTITIONS,
    }
    stream = StreamFixture(load_settings(cache_dir=directory, **flags))
    stream.publish_shop()
    stream.pin_model(train_shop_model())
    flags |= {
        "kafka__request_timeout_s": REQUEST_TIMEOUT_S,
        "worker__session_timeout_s": SESSION_TIMEOUT_S,
        "worker__shed_after_s": "inf",
        "compaction__trends": False,
    }
    traffic = TrafficGenerator(stream, seed, rate)
    import_events(stream.settings, traffic.devices.history)
    with WorkerPool(directory, **flags) as workers:
        injector = FaultInjector(workers, broker, seed, program)
        traffic.start()
        try:
            for fault in ("join", *faults):
                injector.inject_fault(fault)
                if fault in ("kill", "terminate"):
                    import_events(stream.settings, traffic.devices.history)
        finally:
            traffic.stop_traffic()
        wait_until(injector.has_loaded_profiles, 180, "the profiles to load")
        stream.wait_committed()
        injector.stop_all()
        # With a minimal idle timeout, a last worker moves every session to history.
        last = workers.start(sessions__idle_timeout_s=0.1)
        wait_until(lambda: not read_latest_values(broker.address, stream.names.sessions))
        assert last.stop() == 0
    lists = stream.read_lists(0)
    snapshot_seqs = find_snapshot_seqs(stream)
    click_lists = [e for e in lists if (e["session_id"], e["seq"]) not in snapshot_seqs]
    errors = _check_lists(traffic, click_lists, lists, _replay_traffic(stream, traffic))
    # A click without an event id that a producer writes twice is two clicks to a worker.
    originals = [m for m in read_topic(broker.address, stream.names.clicks) if not m.headers()]
    errors["records that the producers wrote twice"] = len(originals) - traffic.record_count
    history = read_topic(broker.address, stream.names.history)
    streamed = [message for message in history if IMPORT_HEADER not in (message.headers() or ())]
    errors |= _check_history(traffic, streamed)
    errors |= check_profiles(history, read_topic(broker.address, stream.names.profiles))
    return FaultRunResult(
        len(traffic.clicks), len(click_lists) - len(traffic.clicks), injector.slowest_exit_s, errors
    )


def _replay_traffic(stream, traffic):
    """Return `replay`'s lists; without profiles for the sessions whose past arrived after them."""
    late_clicks = [e for e in traffic.clicks if e["session_id"] in traffic.late_order_ids]
    clicks = [e for e in traffic.clicks if e["session_id"] not in traffic.late_order_ids]
    config_path = stream.settings.cache_dir / "no-profiles.toml"
    config_path.write_text("profiles.enabled = false")
    lists = stream.replay(clicks, "--exclude", "seen", history=traffic.devices.history)
    if late_clicks:
        lists += stream.replay(late_clicks, "--exclude", "seen", "--config", config_path)
    return lists


def _check_lists(traffic, click_lists, lists, expected_lists):
    by_seq = {}
    contradictions = 0
    may_differ = traffic.returning_ids | traffic.backlog_ids
    for entry in click_lists:
        first = by_seq.setdefault((entry["session_id"], entry["seq"]), entry)
        contradictions += first != entry and entry["session_id"] not in may_differ
    list_counts = collections.Counter(session_id for session_id, _ in by_seq)
    click_counts = collections.Counter(event["session_id"] for event in traffic.clicks)
    last = {
        session_id: without_seq(entry) for session_id, entry in keep_newest_lists(lists).items()
    }
    return {
        "events with no list": (click_counts - list_counts).total(),
        "events applied twice": (list_counts - click_counts).total(),
        "repeated lists that differ": contradictions,
        "last lists unlike replay's": sum(
            last.get(session_id) != without_seq(entry)
            for session_id, entry in keep_newest_lists(expected_lists).items()
            if session_id not in traffic.late_view_ids
        ),
    }


def _check_history(traffic, messages):
    visits = collections.Counter(
        (session_id, min(times), max(times), len(times))
        for (session_id, _), times in traffic.visits.items()
        if session_id not in traffic.backlog_ids
    )
    summaries = summarize_records([message.value() for message in messages])
    saved = collections.Counter(
        (entry.session_id, entry.first_ts, entry.last_ts, entry.n_events)
        for entry in summaries
        if entry.session_id not in traffic.backlog_ids
    )
    compacted = {message.key(): message.value() for message in messages}
    stored = collections.Counter(decode_sessions(compacted.items()).select(_EVENT_FIELDS).rows())
    consented = [event for event in traffic.clicks if event.get("consent", True)]
    sent = collections.Counter(map(operator.itemgetter(*_EVENT_FIELDS), consented))
    return {
        "events missing from history": (sent - stored).total(),
        "events in history too many": (stored - sent).total(),
        "events stored twice": max(sum(entry.n_events for entry in summaries) - sent.total(), 0),
        "visits missing from history": (visits - saved).total(),
        "history records too many": (saved - visits).total(),
    }
