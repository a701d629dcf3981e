"""What `forking` loads once. Nothing here may start a thread, since a fork would lose it."""

import gc

import pytest  # noqa: F401

import yoda_stream.cli
import yoda_stream.worker.app  # noqa: F401
from yoda_stream.kafka.protocol.partitioner import partition_session_ids

partition_session_ids([""], 1)  # numba sets itself up when it loads its first kernel.
gc.freeze()
