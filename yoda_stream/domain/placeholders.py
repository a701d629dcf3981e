"""The texts with which exports and trackers fill in a missing value."""

PLACEHOLDERS = frozenset(
    {
        *("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan"),
        *("NULL", "null", "Null", "(null)", "None", "none", "nil", "\\N"),
        *("undefined", "(not set)", "[object Object]"),
    }
)
"""As an optional id, each of these is no id. A required id or an attribute keeps it."""
