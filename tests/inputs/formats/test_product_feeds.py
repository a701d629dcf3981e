"""Rules that Google's and Meta's feeds share."""

import pytest

from yoda_stream.inputs.files.load import inspect_catalog, read_catalog


@pytest.mark.parametrize("format", ["google-merchant", "meta"])
def test_item_past_its_expiration_date_is_unavailable(save, format):
    feed = save(
        "id,availability,expiration_date\n"
        "expired,in stock,2016-07-11T11:07+0100\n"
        "current,in stock,2999-01-01\n"
        "undated,in stock,\n"
    )
    items = read_catalog(feed, format=format).items
    assert [item.item_id for item in items if item.available] == ["current", "undated"]


def test_meta_feed_without_links_is_detected(save):
    feed = save("id,availability,quantity_to_sell_on_facebook\n1,in stock,5\n")
    assert inspect_catalog(feed, None, None).report.likely_format == "meta"
