"""Detection of the format of an input that was read with the wrong one."""

import pytest

from tests.support.formats import (
    CATALOG_FILES,
    EVENT_FILES,
    FORMATS,
)
from yoda_stream.inputs.files.load import inspect_catalog, inspect_events


@pytest.mark.parametrize("name", EVENT_FILES)
def test_event_format_is_detected(name):
    format, _ = EVENT_FILES[name]
    wrong_format = "shopify" if format == "canonical" else "canonical"
    report = inspect_events(FORMATS / "events" / name, None, wrong_format).report
    assert (report.accepted, report.likely_format) == (0, format)


@pytest.mark.parametrize("name", CATALOG_FILES)
def test_catalog_format_is_detected(name):
    format, _ = CATALOG_FILES[name]
    wrong_format = "google-merchant" if format == "canonical" else "canonical"
    catalog = inspect_catalog(FORMATS / "catalog" / name, None, wrong_format)
    assert (catalog.report.accepted, catalog.report.likely_format) == (0, format)
