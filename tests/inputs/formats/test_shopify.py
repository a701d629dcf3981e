"""Shopify's product CSV."""

import pytest

from tests.support.formats import FORMATS
from yoda_stream.inputs.files.load import read_catalog, read_events

SHOPIFY_CSV = (FORMATS / "catalog/shopify-products.csv").read_text(encoding="utf-8")


def test_shopify_current_headers_match_legacy_headers(save):
    header, body = SHOPIFY_CSV.split("\n", 1)
    for old, new in {
        "Handle": "URL handle",
        "Published": "Published on online store",
        "Option1 Name": "Option1 name",
        "Option1 Value": "Option1 value",
        "Variant SKU": "SKU",
        "Variant Inventory Tracker": "Inventory tracker",
        "Variant Inventory Qty": "Inventory quantity",
        "Variant Inventory Policy": "Continue selling when out of stock",
        "Variant Price": "Price",
        "Image Src": "Product image URL",
    }.items():
        header = header.replace(old, new)
    legacy_items = read_catalog(save(SHOPIFY_CSV, "legacy_items"), format="shopify").items
    assert read_catalog(save(f"{header}\n{body}"), format="shopify").items == legacy_items
    assert legacy_items[4].attributes["color"] == "Red"


@pytest.mark.parametrize(
    ("old", "new", "unavailable"),
    [
        ('cups",true', 'cups",FALSE', {"MUG-BLU", "MUG-RED", "SCALE-2"}),
        ("4.jpg,1,false,active", "4.jpg,1,false,draft", {"MUG-BLU", "MUG-RED", "SCALE-2"}),
        ("shopify,15,", "shopify,-1,", {"MUG-RED", "SCALE-2"}),
        ("Variant Inventory Qty", "Unused", set()),
    ],
)
def test_shopify_availability_is_derived_from_inventory_columns(old, new, unavailable, save):
    items = read_catalog(save(SHOPIFY_CSV.replace(old, new)), format="shopify").items
    assert {item.item_id for item in items if not item.available} == unavailable


def test_variants_without_sku_join_pixel_events_by_handle(save):
    text = (
        "Handle,Title,Option1 Name,Option1 Value,Variant SKU,Variant Price\n"
        "teapot,Teapot,Title,Default Title,,20\ncup,Cup,Colour,Red,,6\ncup,,,Blue,,6\n"
    )
    teapot, cup = read_catalog(save(text), format="shopify").items
    assert (teapot.item_id, cup.item_id, cup.attributes["colour"]) == (
        "teapot",
        "cup",
        ["Red", "Blue"],
    )
    variant = {"sku": None, "product": {"url": "/en/products/cup?variant=1"}}
    events = [
        {"clientId": "c", "name": name, "data": data}
        for name, data in {
            "product_viewed": {"productVariant": variant},
            "product_added_to_cart": {"cartLine": {"merchandise": variant}},
            "checkout_completed": {"checkout": {"lineItems": [{"variant": variant}]}},
        }.items()
    ]
    assert read_events(save(events), format="shopify").clicks["item_id"].to_list() == ["cup"] * 3


@pytest.mark.parametrize("step", [1, -1])
def test_live_listing_overrides_draft_copy(step, save):
    rows = ["pot,Pot,POT-1,active\n", "pot-copy,Copy,POT-1,draft\n"][::step]
    catalog = read_catalog(
        save("Handle,Title,Variant SKU,Status\n" + "".join(rows)), format="shopify"
    )
    assert [(item.available, item.attributes["title"]) for item in catalog.items] == [(True, "Pot")]
    assert "'POT-1'" in catalog.report.warnings[0]


def test_variant_has_own_image_or_products_first(save):
    text = (
        "Handle,Title,Variant SKU,Image Src,Variant Image\n"
        "tee,Tee,S,front.jpg,\ntee,,M,size-chart.jpg,\ntee,,L,,large.jpg\n"
    )
    images = [item.attributes["image"] for item in read_catalog(save(text), format="shopify").items]
    assert images == ["front.jpg", "front.jpg", "large.jpg"]


def test_variant_of_broken_product_row_is_rejected(save):
    text = "Handle,Title,Variant SKU,Status\ntee,Tee, new,S,draft\ntee,,M,\npot,Pot,POT,active\n"
    assert [item.item_id for item in read_catalog(save(text), format="shopify").items] == ["POT"]
