"""Products: which items are variants of one another, and the id that a scorer knows them by.

A *variant group* is a group of the catalogue, or an item with no group. Its product id is the
first model row that holds one of its members, or else the model's row count plus the group's code.
"""

from typing import NamedTuple

import numpy as np

from yoda_stream.engine.catalog.item_table import AVAILABLE, DELETED, TEXT_UNIT
from yoda_stream.kernels.array_types import Int32Array, Int64Array, RecordArray, UInt8Array
from yoda_stream.kernels.jit import inline, lean_kernel
from yoda_stream.kernels.json_lines import compare_lines

RANK_BITS = 39
COLD_START_RANK = 1 << (RANK_BITS - 1)
"""Products without a model row rank from here on, after all those with one."""
LINK = np.dtype(
    [
        ("product", "i4"),
        ("position", "i4"),  # among the model's item ids, from 1; 0 if absent
        ("row", "i4"),
        ("linked_product", "i4"),  # of a variant group: 1 + the product whose list holds it
        ("next_group", "i4"),
        ("previous_group", "i4"),
        ("rank", "i8"),  # in backfill order, from 1; 0 if it is never backfilled
    ]
)


class ProductIndex(NamedTuple):
    """The arrays that map item codes to products, and products to their variants."""

    items: RecordArray  # ITEM[code]
    text: UInt8Array  # the item table's id text
    links: RecordArray  # LINK[code]
    first_group: Int32Array  # [product]
    marks: Int32Array  # [product]: scratch, zero between calls


@inline
def get_next_variant(products: ProductIndex, product: int, code: int) -> int:
    """Return the variant of `product` in `products` after `code`; 0 starts and ends the list."""
    group = products.first_group[product]
    if code:
        item = products.items[code]
        if item.next_member:
            return int(item.next_member)
        group = products.links[item.group or code].next_group
    return int(products.items[group].first_member)


@inline
def choose_preferred_variant(products: ProductIndex, code: int, other: int) -> int:
    """Return the more popular of `code` and `other` (or 0) in `products`, else the first by id."""
    if not other:
        return code
    position = products.links[code].position
    other_position = products.links[other].position
    if position or other_position:
        return code if not other_position or 0 < position < other_position else other
    offset = products.items[code].text_block * TEXT_UNIT
    other_offset = products.items[other].text_block * TEXT_UNIT
    return code if compare_lines(products.text, offset, products.text, other_offset) < 0 else other


@inline
def _unlink_group(products: ProductIndex, group: int) -> None:
    links = products.links
    link = links[group]
    if link.previous_group:
        links[link.previous_group].next_group = link.next_group
    else:
        products.first_group[link.linked_product - 1] = link.next_group
    if link.next_group:
        links[link.next_group].previous_group = link.previous_group
    link.linked_product = 0


@lean_kernel
def link_variant_groups(
    products: ProductIndex, model_row_count: int, groups: Int64Array, changed_products: Int64Array
) -> int:
    """Link each variant group to its product; return the length of the output.

    Args:
        products: The index to update.
        model_row_count: The number of rows of the model.
        groups: int64[n], the codes of the variant groups.
        changed_products: int64[2 * n], receives the products that gain or lose a group.
    """
    items = products.items
    links = products.links
    count = 0
    for group in groups:
        link = links[group]
        first_member = items[group].first_member
        product = model_row_count + group
        code = first_member
        while code:
            if links[code].position:
                product = min(product, links[code].row)
            code = items[code].next_member
        if link.linked_product and (not first_member or link.linked_product != product + 1):
            changed_products[count] = link.linked_product - 1
            count += 1
            _unlink_group(products, group)
        if not first_member:
            continue
        if not link.linked_product:
            link.linked_product = product + 1
            link.next_group = products.first_group[product]
            link.previous_group = 0
            if link.next_group:
                links[link.next_group].previous_group = group
            products.first_group[product] = group
        changed_products[count] = product
        count += 1
        if product < model_row_count:
            rank = product + 1
        else:  # A hash gives every worker the same order, whenever each first saw the item.
            rank = COLD_START_RANK + items[group].hash % COLD_START_RANK
        code = first_member
        while code:
            is_known = links[code].position or items[code].status >= AVAILABLE
            links[code].product = product
            links[code].rank = rank if is_known and items[code].status != DELETED else 0
            code = items[code].next_member
    return count


@lean_kernel
def find_leading_variants(
    products: ProductIndex, product_ids: Int64Array, codes: Int64Array
) -> None:
    """Find the variant in `products` whose catalogue row describes each of `product_ids`.

    `codes` receives its code, or 0 if no variant has a row. Both arrays are int64[n].
    """
    for index in range(len(product_ids)):
        codes[index] = 0
        code = get_next_variant(products, product_ids[index], 0)
        while code:
            if products.items[code].status >= AVAILABLE:
                codes[index] = choose_preferred_variant(products, code, codes[index])
            code = get_next_variant(products, product_ids[index], code)
