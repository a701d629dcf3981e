"""Settings that constrain recommendation lists: business rules and placements."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    model_validator,
)

from yoda_stream.limits import MAX_CONDITIONAL_RULES, MAX_EXCLUDED_ITEMS, MAX_ID_LENGTH, MAX_TOP
from yoda_stream.settings.base import Section
from yoda_stream.settings.filters import Bounds, Clause, Filter, normalize_attribute_name
from yoda_stream.settings.strategies import Objective, Strategy

MAX_BOOST = 1000
ID_FIELDS = ("item_id", "group_id")
"""The fields that the `when` of a conditional rule takes beside attributes."""

Attribute = Annotated[str, AfterValidator(normalize_attribute_name)]
Exclude = Literal["none", "current", "seen"]
Count = Annotated[int, Field(ge=1, le=MAX_TOP)]
Factor = Annotated[float, Field(ge=1 / MAX_BOOST, le=MAX_BOOST)]


class Range(Section):
    """An inclusive range of numbers, with at least one bound."""

    min: Annotated[float, Field(allow_inf_nan=False)] | None = None
    """The least number in the range."""
    max: Annotated[float, Field(allow_inf_nan=False)] | None = None
    """The greatest number in the range."""

    @property
    def bounds(self) -> Bounds:
        """`min` and `max`, infinite where unset."""
        minimum = -math.inf if self.min is None else self.min
        return minimum, math.inf if self.max is None else self.max

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("a range needs min, max or both")
        minimum, maximum = self.bounds
        if minimum > maximum:
            raise ValueError(f"min {minimum:g} is above max {maximum:g}")
        return self


class RangeBoost(Range):
    """A boost of the items whose attribute is within a range."""

    factor: Factor
    """The multiplier on their odds."""


class Pin(Section):
    """An item at a fixed position of a list."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    item_id: Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH)]
    """An item id, or a group id to show any eligible variant."""
    position: Count
    """The position in the list, from 1."""
    start: AwareDatetime | None = None
    """When the pin starts, with a time zone, such as `2027-02-01T00:00:00Z`."""
    end: AwareDatetime | None = None
    """The first instant at which the pin no longer applies."""

    @model_validator(mode="after")
    def _check_dates(self) -> Self:
        if self.start and self.end and self.start >= self.end:
            raise ValueError(f"start {self.start} is not before end {self.end}")
        return self


def _wrap_range(value: Any) -> Any:
    return [value] if isinstance(value, dict) else value


BlockedValues = Annotated[list[bool | float | str | Range], BeforeValidator(_wrap_range)]
Boosts = dict[str, Factor] | list[RangeBoost]


class RuleSet(Section):
    """The rules that may be either general or conditional."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    block_items: frozenset[str] = frozenset()
    """Item ids to exclude from every list. A group id blocks all of its variants."""
    block: dict[Attribute, BlockedValues] = {}
    """Attribute values or ranges to exclude from every list, such as
    `{ brand = ["Acme"], price = { max = 2 } }`."""
    boost: dict[Attribute, Boosts] = {}
    """Multipliers on the odds of attribute values or ranges, such as
    `{ brand = { Acme = 1.5 }, price = [{ min = 50, factor = 2 }] }`."""
    boost_items: dict[str, Factor] = {}
    """Multipliers by item or group id, such as `{ GIFT-BOX = 100 }`. They also add the item to
    the candidates; 1,000 ranks it first."""
    pin: list[Pin] = []
    """Items to show at fixed positions, while they are eligible."""
    cap: dict[Attribute, Count] = {}
    """The maximum number of items in a list per attribute value, such as `{ brand = 2 }`."""
    same: list[Attribute] = []
    """Attributes in which every item must equal the trigger, such as `["category"]`."""
    catalog_only: bool | None = None
    """Exclude items that have never had a catalogue row; by default, if the catalogue covers
    80% of the traffic."""

    @property
    def has_boosts(self) -> bool:
        """Whether `boost` or `boost_items` is set."""
        return bool(self.boost or self.boost_items)

    def get_block_clauses(self) -> list[Clause]:
        """Return `block` as clauses, each of which blocks the items that satisfy it."""
        clauses = []
        for name, entries in self.block.items():
            if values := tuple(entry for entry in entries if not isinstance(entry, Range)):
                clauses.append(Clause(name, values))
            clauses += [
                Clause(name, (), each.bounds) for each in entries if isinstance(each, Range)
            ]
        return clauses


class ConditionalRules(RuleSet):
    """Rules that apply to a list only if its trigger, or an item in the basket, matches."""

    when: Annotated[Filter, Field(min_length=1)]
    """A filter, such as `{ category = ["Kids"] }`. It may also name `item_id` and `group_id`."""


class Rules(RuleSet):
    """Business rules that filter and reorder a list."""

    conditional: Annotated[list[ConditionalRules], Field(max_length=MAX_CONDITIONAL_RULES)] = []
    """Up to 20 sets of further rules, each of which applies `when` the trigger or an item in the
    basket matches."""

    def merge_with(self, other: Rules) -> Rules:
        """Return the union with `other`, whose boosts, caps and pins take precedence."""
        if other == Rules():
            return self
        catalog_only = self.catalog_only if other.catalog_only is None else other.catalog_only
        return Rules.model_construct(
            block_items=self.block_items | other.block_items,
            block={
                name: self.block.get(name, []) + other.block.get(name, [])
                for name in self.block | other.block
            },
            boost=self.boost
            | {name: _merge_boosts(self.boost.get(name), own) for name, own in other.boost.items()},
            boost_items=self.boost_items | other.boost_items,
            pin=other.pin + self.pin,
            cap=self.cap | other.cap,
            same=list(dict.fromkeys(self.same + other.same)),
            catalog_only=self.catalog_only or catalog_only,
            conditional=self.conditional + other.conditional,
        )

    def remove_pins(self) -> Self:
        """Return a copy without pins."""
        conditional = [rule.model_copy(update={"pin": []}) for rule in self.conditional]
        return self.model_copy(update={"pin": [], "conditional": conditional})


def _merge_boosts(general: Boosts | None, specific: Boosts) -> Boosts:
    """Values merge by key. Ranges may overlap, so those of `specific` replace `general`."""
    if isinstance(general, dict) and isinstance(specific, dict):
        return general | specific
    return specific


class Placement(Section):
    """The list settings of one location on a site, such as the cart page."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    strategy: Strategy = "next"
    """The question that the list answers."""
    objective: Objective | None = None
    """What the ranking maximises; by default `purchase` for `bought_together` and `buy_again`,
    and otherwise `click`."""
    top: Count | None = None
    """The number of items in a list; by default, the top-level `top`."""
    exclude: Exclude | None = None
    """The session items to exclude; by default, the top-level `exclude`."""
    exclude_basket: bool = False
    """Also exclude the items in the basket, and their variants."""
    exclude_items: Annotated[list[str], Field(max_length=MAX_EXCLUDED_ITEMS)] = []
    """Item or group ids to exclude, with their variants."""
    filter: Filter = {}
    """Conditions that every item must meet, such as `{ size = ["M"], price = { max = 30 } }`."""
    rules: Rules = Rules()
    """Rules that apply in addition to the top-level `rules`."""

    def get_objective(self) -> Objective:
        """Return `objective`, or the default of `strategy` if it is unset."""
        is_about_orders = self.strategy in ("bought_together", "buy_again")
        return self.objective or ("purchase" if is_about_orders else "click")


DEFAULT_PLACEMENTS = {
    "product": Placement(exclude="current"),
    "cart": Placement(strategy="bought_together", exclude="current", exclude_basket=True),
    "home": Placement(strategy="for_you", exclude="current"),
    "bought_together": Placement(strategy="bought_together", exclude="current"),
    "similar": Placement(strategy="similar", exclude="current"),
    "buy_again": Placement(strategy="buy_again", exclude="current"),
    "recently_viewed": Placement(strategy="recently_viewed", exclude="current"),
    "trending": Placement(strategy="trending", exclude="current"),
}


def _merge_with_defaults(overrides: Any) -> Any:
    """Apply `overrides` by key, so that `cart.top` keeps `home` and `cart.exclude_basket`."""
    if not isinstance(overrides, dict):
        return overrides
    merged: dict[str, Any] = DEFAULT_PLACEMENTS | overrides
    for name, default in DEFAULT_PLACEMENTS.items():
        if isinstance(merged[name], dict):
            merged[name] = default.model_dump() | merged[name]
    return merged


def _check_included(names: list[str]) -> list[str]:
    if reserved := {"item_id", "score", "source", "reason"}.intersection(names):
        raise ValueError(f"{min(reserved)!r} is already a field of every listed item")
    return names


PlacementName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
Placements = Annotated[dict[PlacementName, Placement], BeforeValidator(_merge_with_defaults)]
IncludedFields = Annotated[list[Attribute], AfterValidator(_check_included)]
