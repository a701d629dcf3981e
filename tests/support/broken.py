"""`yoda-stream`, with an injected defect: `python -m tests.support.broken DEFECT worker ...`."""

import asyncio
import sys

import pytest

from yoda_stream.cli import main
from yoda_stream.engine.engine import Engine
from yoda_stream.kafka.client.producer import BatchProducer
from yoda_stream.kafka.stores.changelog import Changelog
from yoda_stream.worker.profiles.partition import ProfileFollower

commit_transaction = Changelog.commit_transaction
process_batch = Engine.process_batch


async def wait_forever(*_):
    await asyncio.Event().wait()


def commit_without_sessions(self, _sessions, *others):
    return commit_transaction(self, [], *others)


def hang_on_session_commit(self, sessions, *others):
    return wait_forever() if sessions else commit_transaction(self, sessions, *others)


def process_batch_then_raise(self, *arguments):
    process_batch(self, *arguments[:-2], lambda *_: None, arguments[-1])
    if self.inspect_session("s"):
        raise RuntimeError("a bug")


DEFECTS = {
    "no-changelog": (Changelog, "commit_transaction", commit_without_sessions),
    "no-commit": (Changelog, "commit_transaction", hang_on_session_commit),
    "no-delivery": (BatchProducer, "_send_queues", lambda *_: None),
    "no-profile-load": (ProfileFollower, "follow_topic", wait_forever),
    "bug": (Engine, "process_batch", process_batch_then_raise),
}
# Unlike the built-in `setattr`, this raises if the method has been renamed.
pytest.MonkeyPatch().setattr(*DEFECTS[sys.argv.pop(1)])
main()
