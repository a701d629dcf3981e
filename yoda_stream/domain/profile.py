"""A person's ended sessions, in the form that scorers read."""

import numpy as np

MAX_PROFILE_CELLS = 300

PROFILE_CELL = np.dtype(
    [
        ("item", "i4"),
        ("age_s", "i4"),  # from the end of its session to the time of the query
        ("sessions_back", "i2"),  # 0 for the latest ended session
        ("hits", "u1"),
        ("kinds", "u1"),  # a bit for each event type, as in a Feature Matrix cell
    ]
)
"""One item of one ended session. Cells are ordered newest first."""
