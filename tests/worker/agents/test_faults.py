"""An operator may kill anything at any time. `benchmarks/faults.py` is the long version."""

import random

import pytest

from tests.support.faults import FAULTS, run_faults
from tests.support.worker import get_broken_program
from yoda_stream.demo.broker import LocalBroker

pytestmark = pytest.mark.kafka


def test_no_fault_loses_or_repeats_an_event(tmp_path):
    faults = random.Random(3).sample(FAULTS, len(FAULTS))
    with LocalBroker() as broker:
        result = run_faults(broker, tmp_path, faults, seed=3)
    assert result.n_events > 1000
    assert result.errors == dict.fromkeys(result.errors, 0)


def test_the_checker_fails_without_the_changelog(broker, tmp_path):
    errors = run_faults(
        broker, tmp_path, ["terminate"], seed=3, program=get_broken_program("no-changelog")
    ).errors
    assert errors["last lists unlike replay's"] > 0
    assert errors["visits missing from history"] > 0
