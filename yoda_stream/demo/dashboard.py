"""The demo in a terminal: a live table there, and plain lines anywhere else."""

import collections
import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import orjson
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from yoda_stream.common.clock import get_epoch_ms
from yoda_stream.demo.experiment import BASELINE_ARM
from yoda_stream.domain.types import Item
from yoda_stream.engine.responses import Recommendations

_NO_MODEL = "none"
_ITEMS_SHOWN = 3
_SCREEN_INTERVAL_S = 0.5  # Slow enough to read.
_LINE_INTERVAL_S = 1
_RESERVED_LINES = 10


class DemoDashboard:
    """The lists read from Kafka, and the models that the worker has served."""

    def __init__(self, catalog: Sequence[Item], console_url: str) -> None:
        self.console_url = console_url
        self.n_lists = 0
        self.n_sent: int | None = None
        """Set once the last click has been sent."""
        self._pending_lists: collections.deque[Recommendations] = collections.deque(maxlen=10)
        self.model_notices: list[str] = []
        self._seen_versions = {_NO_MODEL}
        self._latencies_ms: collections.deque[int] = collections.deque(maxlen=1000)
        self._items = {item.item_id: item for item in catalog}

    def add_messages(self, messages: list[bytes]) -> None:
        """Count the lists in `messages`, and record their latencies."""
        read_ms = get_epoch_ms()
        for message in messages:
            recommendations = orjson.loads(message)
            if recommendations.get("experiment", {}).get("arm") != BASELINE_ARM:
                self._pending_lists.append(recommendations)
            self._latencies_ms.append(read_ms - recommendations["ts"])
        self.n_lists += len(messages)

    def record_model(self, version: str) -> bool:
        """Return whether the model `version` is new, and if so add a notice."""
        if version in self._seen_versions:
            return False
        self._seen_versions.add(version)
        self.model_notices.append(f"new model {version} at {time.strftime('%H:%M:%S')}")
        return True

    def record_conclusion(self, conclusion: str) -> None:
        """Add a notice with the experiment's `conclusion`."""
        self.model_notices.append(f"experiment on simulated shoppers: {conclusion.rstrip('.')}")

    def format_summary(self) -> str:
        """Return one line with the list count and the latency."""
        if len(self._latencies_ms) < 2:
            return f"{self.n_lists:,} lists"
        *_, p90_ms = statistics.quantiles(self._latencies_ms, n=10, method="inclusive")
        latency = f"median {statistics.median(self._latencies_ms):.0f} ms, p90 {p90_ms:.0f} ms"
        return f"{self.n_lists:,} lists; from click to list through Kafka: {latency}"

    def take_row(self) -> tuple[str, str, list[str]] | None:
        """Return the session, click and first titles of a recent list that was not shown yet."""
        if not self._pending_lists:
            return None
        recommendations = self._pending_lists.popleft()
        titles = [
            self._get_title(item["item_id"]) for item in recommendations["items"][:_ITEMS_SHOWN]
        ]
        return (
            _replace_control_characters(str(recommendations["session_id"])),
            self._get_title(str(recommendations["trigger"])),
            titles,
        )

    def _get_title(self, item_id: str) -> str:
        item = self._items.get(item_id)
        return _replace_control_characters(
            str(item.attributes.get("title", item_id)) if item else item_id
        )


def _replace_control_characters(text: str) -> str:
    """Replace control characters in `text`, so that a title cannot move the cursor."""
    return "".join(character if character.isprintable() else " " for character in text)


@contextlib.contextmanager
def display_dashboard(dashboard: DemoDashboard) -> Iterator[Callable[[], None]]:
    """Yield a function that renders `dashboard`, and print its summary on exit."""
    try:
        if sys.stdout.isatty():
            with Live(console=Console(emoji=False), auto_refresh=False, screen=True) as live:
                yield _throttle_calls(
                    _SCREEN_INTERVAL_S, _ScreenRenderer(dashboard, live).render_frame
                )
        else:
            yield _throttle_calls(_LINE_INTERVAL_S, _LineRenderer(dashboard).render_frame)
    finally:
        print(dashboard.format_summary(), flush=True)


def _throttle_calls(interval_s: float, render_frame: Callable[[], None]) -> Callable[[], None]:
    next_call_at = 0.0

    def call_if_due() -> None:
        nonlocal next_call_at
        if time.monotonic() >= next_call_at:
            next_call_at = time.monotonic() + interval_s
            render_frame()

    return call_if_due


class _LineRenderer:
    def __init__(self, dashboard: DemoDashboard) -> None:
        self._dashboard = dashboard
        self._printed_count = 0

    def render_frame(self) -> None:
        for notice in self._dashboard.model_notices[self._printed_count :]:
            print(f"{notice}; so far {self._dashboard.format_summary()}", flush=True)
            self._printed_count += 1
        if row := self._dashboard.take_row():
            session_id, trigger_title, titles = row
            print(f"{session_id} clicked {trigger_title} -> {' | '.join(titles)}", flush=True)


class _ScreenRenderer:
    def __init__(self, dashboard: DemoDashboard, live: Live) -> None:
        self._dashboard = dashboard
        self._live = live
        self._rows: collections.deque[tuple[str, str, list[str]]] = collections.deque(maxlen=40)

    def render_frame(self) -> None:
        dashboard = self._dashboard
        if row := dashboard.take_row():
            self._rows.appendleft(row)
        table = Table(expand=True, box=None, header_style="dim", pad_edge=False)
        for heading, ratio in (("Session", 2), ("Clicked", 4), ("Its list begins", 5)):
            table.add_column(heading, ratio=ratio, no_wrap=True)
        n_rows = max((self._live.console.height - _RESERVED_LINES) // (_ITEMS_SHOWN + 1), 1)
        for session, clicked, titles in list(self._rows)[:n_rows]:
            titles_text = Text(
                "".join(f"{rank}. {title}\n" for rank, title in enumerate(titles, 1))
            )
            table.add_row(Text(session, "dim"), Text(clicked, "bold cyan"), titles_text)
        models = [Text(notice, "green") for notice in dashboard.model_notices[:-3:-1]] or [
            Text("no model yet: the worker is training its first from Kafka", "yellow")
        ]
        completion_note = "" if dashboard.n_sent is None else "All clicks have been played. "
        banner = Text.assemble(("yoda-stream", "bold green"), f"  console: {dashboard.console_url}")
        footer = Text(f"{completion_note}Ctrl-C stops everything.", "dim")
        screen = Group(banner, Text(dashboard.format_summary()), *models, footer, Text(), table)
        self._live.update(screen, refresh=True)
