"""The built-in formats, defined with the same field mappings that users write in settings."""

from typing import Any

from yoda_stream.domain.types import CLICK_TYPES
from yoda_stream.errors import SettingsError
from yoda_stream.settings.inputs import CatalogMapping, EventMapping

SNOWPLOW_ACTION = (
    "unstruct_event_com_snowplowanalytics_snowplow_ecommerce_snowplow_ecommerce_action_1"
)
SNOWPLOW_PRODUCTS = "contexts_com_snowplowanalytics_snowplow_ecommerce_product_1"
_SNOWPLOW_SESSION = "contexts_com_snowplowanalytics_snowplow_client_session_1[0]"
"""The entity in which mobile trackers send the session. Warehouses use snake case in it."""

_SEGMENT = EventMapping(
    session_id=("anonymousId", "userId"),
    item_id=("properties.product_id", "properties.products[].product_id"),
    ts=("timestamp", "receivedAt"),
    type=("event", "type"),
    user_id=("userId",),
    event_id=("messageId",),
    visitor_id=("anonymousId",),
    price=("properties.products[].price", "properties.price"),
    quantity=("properties.products[].quantity", "properties.quantity"),
    list_id=("properties.list_id",),
    types={
        "Product Viewed": "view",
        "Product Added": "cart",
        "Order Completed": "purchase",
        "Product List Viewed": "impression",
    },
)

EVENT_PRESETS = {
    "canonical": EventMapping(
        session_id=("session_id",),
        item_id=("item_id",),
        # Without these aliases, such a column would be ignored and a refund read as a view.
        ts=("ts", "timestamp", "event_time", "time"),
        type=("type", "event_type", "event_name", "event", "action"),
        user_id=("user_id",),
        event_id=("event_id",),
        view_ms=("view_ms",),
        consent=("consent",),
        visitor_id=("visitor_id",),
        price=("price",),
        quantity=("quantity",),
        list_id=("list_id",),
        user_trusted=("user_trusted",),
        types={name: name for name in CLICK_TYPES},
        default_type="view",
    ),
    "segment": _SEGMENT,
    "rudderstack": _SEGMENT.model_copy(
        update={"session_id": ("anonymousId + context.sessionId", "anonymousId", "userId")}
    ),
    "snowplow": EventMapping(
        session_id=(
            "domain_sessionid",
            f"{_SNOWPLOW_SESSION}.sessionId",
            f"{_SNOWPLOW_SESSION}.session_id",
        ),
        item_id=(f"{SNOWPLOW_PRODUCTS}[].id",),
        ts=("derived_tstamp", "collector_tstamp"),
        type=(f"{SNOWPLOW_ACTION}.type", "event_name", "event"),
        user_id=("user_id",),
        event_id=("event_id",),
        visitor_id=("domain_userid", f"{_SNOWPLOW_SESSION}.userId", f"{_SNOWPLOW_SESSION}.user_id"),
        price=(f"{SNOWPLOW_PRODUCTS}[].price",),
        quantity=(f"{SNOWPLOW_PRODUCTS}[].quantity",),
        list_id=(f"{SNOWPLOW_ACTION}.name",),
        types={
            "product_view": "view",
            "add_to_cart": "cart",
            "transaction": "purchase",
            "list_view": "impression",
        },
    ),
    "ga4": EventMapping(
        session_id=(
            "user_pseudo_id + event_params[key=ga_session_id].value.int_value",
            "user_pseudo_id",
        ),
        item_id=("items[].item_id",),
        ts=("event_timestamp",),
        type=("event_name",),
        user_id=("user_id",),
        event_id=("user_pseudo_id + event_timestamp + event_name + items[].item_id",),
        visitor_id=("user_pseudo_id",),
        price=("items[].price",),
        quantity=("items[].quantity",),
        list_id=("items[].item_list_id", "event_params[key=item_list_id].value.string_value"),
        types={
            "view_item": "view",
            "add_to_cart": "cart",
            "purchase": "purchase",
            "view_item_list": "impression",
        },
    ),
    "personalize": EventMapping(
        session_id=("sessionId", "USER_ID"),
        item_id=("eventList[].itemId", "eventList[].properties.itemId", "ITEM_ID"),
        ts=("eventList[].sentAt", "TIMESTAMP"),
        type=("eventList[].eventType", "EVENT_TYPE"),
        user_id=("userId", "USER_ID"),
        event_id=(
            "eventList[].eventId",
            "USER_ID + ITEM_ID + TIMESTAMP + EVENT_TYPE",
            "USER_ID + ITEM_ID + TIMESTAMP",
        ),
        default_type="view",
        # Personalize has no device id, and `userId` can be guessed.
        visitor_id=("sessionId", "USER_ID"),
        list_id=("eventList[].recommendationId", "RECOMMENDATION_ID"),
        types={"View": "view", "AddToCart": "cart", "Purchase": "purchase"},
    ),
    "shopify": EventMapping(
        session_id=("clientId",),
        item_id=(
            "data.productVariant.sku",
            "data.cartLine.merchandise.sku",
            "data.checkout.lineItems[].variant.sku",
            # shopify_pixel.py derives these.
            "data.productVariant.handle",
            "data.cartLine.merchandise.handle",
            "data.checkout.lineItems[].variant.handle",
        ),
        ts=("timestamp",),
        type=("name",),
        user_id=("data.checkout.order.customer.id",),
        event_id=("id",),
        visitor_id=("clientId",),
        price=(
            "data.cartLine.merchandise.price.amount",
            "data.checkout.lineItems[].variant.price.amount",
        ),
        quantity=("data.cartLine.quantity", "data.checkout.lineItems[].quantity"),
        types={
            "product_viewed": "view",
            "product_added_to_cart": "cart",
            "checkout_completed": "purchase",
        },
    ),
}

_CANONICAL_CATALOG = CatalogMapping(
    item_id=("item_id",),
    available=("available", "availability", "in_stock"),
    group_id=("group_id",),
    attributes={name: (name,) for name in ("title", "category", "brand", "price")},
)

_PRODUCT_FEED = CatalogMapping(
    item_id=("id",),
    available=("availability",),
    group_id=("item_group_id",),
    attributes={
        "title": ("title",),
        "category": ("product_type", "google_product_category"),
        "brand": ("brand",),
        "price": ("price",),
        "image": ("image_link",),
    },
    separators={"color": "/,", "material": "/,"},
)

CATALOG_PRESETS = {
    "canonical": _CANONICAL_CATALOG,
    "google-merchant": _PRODUCT_FEED,
    "meta": _PRODUCT_FEED,
    # shopify.py derives `available`, `group_id` and the option attributes.
    "shopify": CatalogMapping(
        item_id=("Variant SKU", "SKU"),
        available=("available",),
        group_id=("group_id",),
        attributes={
            "title": ("Title",),
            "category": ("Type", "Product Category"),
            "brand": ("Vendor",),
            "price": ("Variant Price", "Price"),
            "image": ("Variant Image", "Variant image URL", "Image Src", "Product image URL"),
            "tags": ("Tags",),
            "handle": ("Handle", "URL handle"),
        },
    ),
    # woocommerce.py derives `available`, `group_id` and the product attributes.
    "woocommerce": CatalogMapping(
        item_id=("SKU", "ID"),
        available=("available",),
        group_id=("group_id",),
        attributes={
            "title": ("Name",),
            "category": ("Categories",),
            "brand": ("Brands",),
            "price": ("Sale price", "Regular price"),
            "image": ("Images",),
            "tags": ("Tags",),
            "id": ("ID",),
            "sku": ("SKU",),
            "visibility": ("Visibility in catalog",),
        },
    ),
    "debezium": _CANONICAL_CATALOG,
}


def resolve_mapping[Mapping: (EventMapping, CatalogMapping)](
    format: str, presets: dict[str, Mapping], overrides: Mapping
) -> Mapping:
    """Return the mapping of `format` in `presets`, updated by the fields set in `overrides`."""
    if format not in presets:
        raise SettingsError(f'unknown format "{format}"; choose from {", ".join(presets)}')
    changes: dict[str, Any] = {}
    for field in overrides.model_fields_set:
        value = getattr(overrides, field)
        changes[field] = getattr(presets[format], field) | value if type(value) is dict else value
    return presets[format].model_copy(update=changes)
