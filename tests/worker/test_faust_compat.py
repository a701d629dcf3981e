"""The private parts of Faust that `faust_compat` relies on."""

import inspect

import faust
import pytest

from yoda_stream.worker.faust_compat import StatelessApp


@pytest.mark.parametrize("name", ["_create_directories", "_wait_for_table_recovery_completed"])
def test_override_matches_a_method_that_faust_calls(name):
    original = vars(faust.App)[name]
    override = vars(StatelessApp)[name]
    assert list(inspect.signature(original).parameters) == ["self"]
    assert inspect.iscoroutinefunction(original) == inspect.iscoroutinefunction(override)
    assert f"self.{name}()" in inspect.getsource(faust.App)
