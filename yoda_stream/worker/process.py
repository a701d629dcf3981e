"""The lifecycle of a long-running command: its event loop, signal handling and exit."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Coroutine
from typing import Any, NoReturn

import uvloop

from yoda_stream.common.json_logging import configure_json_logging
from yoda_stream.errors import YodaError
from yoda_stream.kafka.client.factory import translate_errors
from yoda_stream.settings import Settings

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

log = logging.getLogger(__name__)


def run_process(settings: Settings, coroutine: Coroutine[Any, Any, None]) -> NoReturn:
    """Run `coroutine` with the logging and Kafka error messages of `settings`, then exit.

    Until `wait_until_stopped` is called, SIGTERM or SIGINT exits immediately.
    """
    configure_json_logging(settings.worker.log_level)
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, lambda *_: _exit_process(0))
    try:
        with translate_errors(settings):
            uvloop.new_event_loop().run_until_complete(coroutine)
    except YodaError as error:
        print(f"error: {error}", file=sys.stderr)
        _exit_process(1)
    except Exception:
        log.exception("crashed")
        _exit_process(1)
    _exit_process(0)


async def wait_until_stopped(failure: asyncio.Future[None]) -> None:
    """Return on SIGTERM or SIGINT, or when `failure` completes; raise its exception if any."""
    stop_requested = asyncio.Event()
    for signal_number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_requested.set)
    failure.add_done_callback(lambda _: stop_requested.set())
    await stop_requested.wait()
    if failure.done():
        failure.result()
    log.info("stopping")


def _exit_process(status: int) -> NoReturn:
    """Exit without joining threads: Faust's consumer thread blocks during a Kafka outage."""
    sys.stderr.flush()
    os._exit(status)
