"""Fixed limits. Input that exceeds them is rejected; docs/guarantees.md lists them for users."""

MAX_MESSAGE_BYTES = 256 * 1024
MAX_NESTING = 32
"""The maximum depth of JSON objects and arrays."""
MAX_ID_LENGTH = 256
"""In characters."""
MAX_SESSION_EVENTS = 200
MAX_TOP = 100
"""The maximum number of items in a recommendation list."""
MAX_RANKED_ITEMS = 1000
"""The maximum number of items in a rank request."""
MAX_FILTER_ATTRIBUTES = 32
MAX_FILTER_VALUES = 1000
"""In one filter, over all of its attributes."""
MAX_FILTER_VALUE_LENGTH = 1024
"""In characters."""
MAX_EXCLUDED_ITEMS = 1000
"""In the `exclude_items` of one request or placement."""
MAX_CONDITIONAL_RULES = 20
"""In one `rules` table. Those of all levels share the 63 bits of a mask."""
MAX_PROMOTED_ITEMS = 100
"""The number of boosts by id, strongest first, that can add their item to a list."""
