"""Google Merchant Center feeds in XML."""

import pytest

from yoda_stream.domain.types import Item
from yoda_stream.errors import InputError
from yoda_stream.inputs.files.load import read_catalog

ATOM_FEED = (
    '<feed xmlns="http://www.w3.org/2005/Atom" xmlns:g="http://base.google.com/ns/1.0">'
    "<entry><id>tag:shop</id><g:id>007</g:id><title>Mug</title></entry></feed>"
)


def test_google_id_overrides_atom_id(save):
    items = read_catalog(save(ATOM_FEED), format="google-merchant").items
    assert items == [Item("007", attributes={"title": "Mug"})]


def test_truncated_xml_is_an_error(save):
    with pytest.raises(InputError, match=r"not valid XML.*line 1"):
        read_catalog(save(ATOM_FEED.removesuffix("</feed>")), format="google-merchant")


def test_repeated_elements_become_a_list(save):
    types = "<g:product_type>Kitchen</g:product_type><g:product_type>Knives</g:product_type>"
    feed = ATOM_FEED.replace("</entry>", f"{types}<g:color>red/green</g:color></entry>")
    [item] = read_catalog(save(feed), format="google-merchant").items
    assert item.attributes["category"] == ["Kitchen", "Knives"]
    assert item.attributes["color"] == ["red", "green"]


def test_meta_feed_hides_archived_items(save):
    text = (
        "# Required | A unique id,# Required | The availability,# Optional,# Optional\n"
        "id,availability,status,product_type\n"
        'A,available for order,active,"Food, Beverages & Tobacco"\n'
        'B,in stock,archived,"Home > Mugs, Gifts > Mugs"\nC,mark_as_sold,,\n'
    )
    items = read_catalog(save(text), format="meta").items
    assert [(item.available, item.attributes.get("category")) for item in items] == [
        (True, "Food, Beverages & Tobacco"),
        (False, ["Home > Mugs", "Gifts > Mugs"]),
        (False, None),
    ]


def test_meta_indexed_columns_become_a_list(save):
    text = "id,product_tags[0],product_tags[1]\nA,knives,steel\nB,,\n"
    items = read_catalog(save(text), format="meta").items
    assert [item.attributes for item in items] == [{"product_tags": ["knives", "steel"]}, {}]
