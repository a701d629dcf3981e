"""The words, flags and quantities with which catalogs state availability."""

import functools
import re
from collections.abc import Mapping

from yoda_stream.inputs.records.values import normalize_name, parse_number_variants, try_parse_flag

# From schema.org's ItemAvailability, Google, Meta, Shopify, WooCommerce, Magento, BigCommerce,
# Salesforce and Wix.
_AVAILABLE_WORDS = (
    "in stock, available, active, enabled, publish, published, backorder, on backorder, "
    "backordered, preorder, presale, limited availability, low stock, partially out of stock, "
    "online only, made to order, build to order, available for order"
)
_UNAVAILABLE_WORDS = (
    "out of stock, oos, not in stock, unavailable, not available, sold out, sold, mark as sold, "
    "discontinued, reserved, in store only, on display to order, inactive, disabled, draft, "
    "pending, private, hidden, unlisted, unpublished, archived, trash, deleted"
)
_SCHEMA_PREFIX = re.compile(r"^(?:https?://)?(?:www\.)?schema(?:\.org/|:)", re.IGNORECASE)
_MAX_WORD_LENGTH = 100


class AvailabilityParser:
    """Parses availability, with `custom_words` taking precedence over the built-in words."""

    def __init__(self, custom_words: Mapping[str, bool]) -> None:
        words = dict.fromkeys(_AVAILABLE_WORDS.split(", "), True)
        words |= dict.fromkeys(_UNAVAILABLE_WORDS.split(", "), False)
        self._flag_by_word = {
            _normalize_word(word): flag for word, flag in (*words.items(), *custom_words.items())
        }
        self.try_parse = functools.lru_cache(maxsize=256)(self._try_parse)
        """Return whether a text means available, or `None` if it is unknown."""

    def _try_parse(self, text: str) -> bool | None:
        flag = self._flag_by_word.get(_normalize_word(text[:_MAX_WORD_LENGTH]))
        if flag is None:
            flag = try_parse_flag(text)
        if flag is None and (quantities := parse_number_variants(text)):
            return max(quantities.values()) > 0
        return flag


def _normalize_word(text: str) -> str:
    """Text without letters keeps its punctuation, so that the status `-1` differs from `1`."""
    text = _SCHEMA_PREFIX.sub("", text.strip())
    return normalize_name(text) if any(map(str.isalpha, text)) else text
