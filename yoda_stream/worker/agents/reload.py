"""Applies the rules and placements of an edited settings file, without a restart."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

import faust

from yoda_stream.errors import YodaError
from yoda_stream.settings import Settings
from yoda_stream.worker.context import WorkerContext

_POLL_INTERVAL_S = 1

log = logging.getLogger(__name__)


def install_agent(
    app: faust.App, context: WorkerContext, path: Path, load_settings: Callable[[], Settings]
) -> None:
    """Add a timer to `app` that applies `load_settings()` to `context` when `path` changes."""
    # The file may have changed since `context.settings` was loaded, so it starts as not applied.
    applied_content: bytes | None = None
    current_content = _read_content(path)
    is_startup = True
    for outcome in ("applied", "refused"):
        context.metrics.settings_reloads.labels(outcome)

    @app.timer(_POLL_INTERVAL_S)  # type: ignore[untyped-decorator]
    async def reload_if_changed() -> None:
        nonlocal applied_content, current_content, is_startup
        previous_content = current_content
        current_content = _read_content(path)
        # A partly written file may be valid and lack its rules, so wait until two reads agree.
        if current_content == applied_content or current_content != previous_content:
            return
        applied_content = current_content
        is_first_load = is_startup
        is_startup = False
        try:
            settings = await asyncio.to_thread(load_settings)  # Long id lists are slow.
            if is_first_load and settings == context.settings:
                return
            await context.rebuilds.run_incrementally(
                context.engine.catalog.create_settings_rebuild(settings)
            )
        except YodaError as error:
            context.metrics.settings_reloads.labels("refused").inc()
            log.error("new settings refused; the old stay in force", extra={"cause": str(error)})
        else:
            for listener in context.settings_listeners:
                await listener(settings)
            context.metrics.settings_reloads.labels("applied").inc()
            log.info("rules and placements reloaded; other settings need a restart")


def _read_content(path: Path) -> bytes | None:
    """Return `None` unless `path` is a readable regular file: a pipe can be read only once."""
    try:
        return path.read_bytes() if path.is_file() else None
    except OSError:
        return None
