"""WooCommerce's product CSV."""

from yoda_stream.inputs.files.load import inspect_catalog, read_catalog
from yoda_stream.settings.inputs import InputSettings

PRODUCTS = """\
ID,Type,SKU,Name,Published,Visibility in catalog,In stock?,Sale price,Regular price,Categories,\
Images,Parent,Attribute 1 name,Attribute 1 value(s)
1,simple,POT,Teapot,1,visible,1,18,20,"Tea > Pots, Gifts\\, boxed","a.jpg, b.jpg",,,
2,simple,DRAFT,Draft,'-1,visible,1,,5,,,,,
3,simple,PRIVATE,Private,0,visible,1,,5,,,,,
4,simple,PENDING,Pending,2,visible,1,,5,,,,,
5,simple,HIDDEN,Hidden,1,hidden,1,,5,,,,,
6,variation,TEE-S,Tee - S,1,visible,backorder,,10,,,id:8,Size,S
7,variation,TEE-M,Tee - M,1,visible,0,,10,,,id:8,Size,M
8,variable,,Tee,1,visible,1,,,Clothing,tee.jpg,,Size,"S, M"
9,variable,CAP,Cap,0,visible,1,,,,,,,
10,variation,,Cap - S,1,visible,1,,7,,,CAP,,
11,simple,POT,Teapot (Copy),-1,visible,1,,20,,,,,
12,variation,TEE-L,Tee without a price,1,visible,1,,,,,id:8,Size,L
13,variable,HAT,Hat without variations,1,visible,1,,,,,,,
"""


def test_only_published_visible_products_in_stock_are_available(save):
    items = read_catalog(save(PRODUCTS), format="woocommerce").items
    assert [item.item_id for item in items if item.available] == ["POT", "TEE-S", "8"]
    groups = {item.item_id: item.group_id for item in items if item.group_id}
    assert groups == {"TEE-S": "8", "TEE-M": "8", "TEE-L": "8", "10": "CAP"}


def test_variation_inherits_from_parent(save):
    items = read_catalog(save(PRODUCTS), format="woocommerce").items
    attributes = {item.item_id: item.attributes for item in items}
    assert attributes["TEE-S"].items() >= {"category": "Clothing", "size": "S"}.items()
    assert attributes["POT"]["category"] == ["Tea > Pots", "Gifts, boxed"]
    assert (attributes["POT"]["price"], attributes["POT"]["image"]) == (18, "a.jpg")


def test_group_id_follows_item_id_mapping(save):
    settings = InputSettings(catalog={"item_id": "ID"})
    items = read_catalog(save(PRODUCTS), settings, "woocommerce").items
    assert {item.group_id for item in items} == {None, "8", "9"}


def test_format_is_suggested(save):
    assert inspect_catalog(save(PRODUCTS), None, None).report.likely_format == "woocommerce"
    report = read_catalog(save(PRODUCTS), InputSettings(catalog={"item_id": "ID"})).report
    assert '"woocommerce"' in report.warnings[0]
