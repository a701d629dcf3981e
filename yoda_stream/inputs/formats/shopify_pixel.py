"""Shopify's web pixel events, in which a variant's SKU is optional."""

import re
from urllib.parse import unquote

from yoda_stream.inputs.records.decoder import Record
from yoda_stream.inputs.records.field_paths import compile_getter

_HANDLE = re.compile(r"/products/([^/?#]+)/?(?:[?#]|$)")
_get_viewed_variant = compile_getter("data.productVariant")
_get_cart_variant = compile_getter("data.cartLine.merchandise")
_get_order_lines = compile_getter("data.checkout.lineItems")
_get_line_variant = compile_getter("variant")
_get_url = compile_getter("product.url")


def add_handles(record: Record) -> None:
    """Give each variant in `record` that has no SKU a `handle`, from its product's URL."""
    variants = [_get_viewed_variant(record), _get_cart_variant(record)]
    if type(lines := _get_order_lines(record)) is list:
        variants += map(_get_line_variant, lines)
    for variant in variants:
        has_no_sku = type(variant) is dict and not variant.get("sku")
        if has_no_sku and (match := _HANDLE.search(str(_get_url(variant)))):
            variant["handle"] = unquote(match[1])
