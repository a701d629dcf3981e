"""The report of reading a file or a topic."""

import logging
from collections import Counter
from dataclasses import dataclass, field

from yoda_stream.errors import InputError
from yoda_stream.inputs.records.outcomes import Rejection, Skip

log = logging.getLogger(__name__)
_MAX_REASONS = 30
_MAX_EXAMPLES = 5


@dataclass
class InputReport:
    """Counts of accepted, skipped and rejected records, with examples and warnings."""

    source: str
    format: str
    mapping_section: str = "events"
    """The section of `inputs` that maps its fields."""
    accepted: int = 0
    skipped: Counter[Skip] = field(default_factory=Counter)
    rejected: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)
    """For each rejection reason, the first few locations with their offending values."""
    warnings: list[str] = field(default_factory=list)
    likely_format: str | None = None
    suggested_settings: str | None = None
    """TOML with which more of the input is read."""
    n_unparsable: int = 0
    """Rejected rows that could not be split into fields."""

    def add_outcome(self, location: str, outcome: Skip | Rejection, count: int = 1) -> None:
        """Record `count` occurrences of `outcome`. `location` is used only for a rejection."""
        if isinstance(outcome, Skip):
            is_full = len(self.skipped) >= _MAX_REASONS
            if outcome.is_unmapped_type and is_full and outcome not in self.skipped:
                outcome = Skip("other types", is_unmapped_type=True)
            self.skipped[outcome] += count
            return
        self.rejected[outcome.reason] += count
        examples = self.examples.setdefault(outcome.reason, [])
        if len(examples) < _MAX_EXAMPLES:
            examples.append(location if outcome.value is None else f"{location}: {outcome.value}")

    def format_counts(self) -> str:
        """Return the one-line summary of the counts."""
        skipped = self.skipped.total()
        rejected = self.rejected.total()
        return (
            f"{self.source} as {self.format}: {self.accepted + skipped + rejected:,} read, "
            f"{self.accepted:,} accepted, {skipped:,} skipped, {rejected:,} rejected"
        )

    def format_skips(self) -> list[str]:
        """Return a line for each skip reason, most frequent first."""
        return [f"skipped {count:,}: {skip.reason}" for skip, count in self.skipped.most_common()]

    def format_problems(self) -> list[str]:
        """Return a line for each rejection reason, most frequent first, and for each warning."""
        rejections = [
            f"rejected {count:,}: {reason} ({'; '.join(self.examples[reason])})"
            for reason, count in self.rejected.most_common()
        ]
        return rejections + [f"warning: {warning}" for warning in self.warnings]

    def log_summary(self) -> None:
        """Log the counts, and each problem as a warning."""
        log.info("%s", self.format_counts())
        for problem in self.format_problems():
            log.warning("%s", problem)

    def require_accepted(self) -> None:
        """Raise an `InputError` that names the likely cause if no record was accepted."""
        if self.accepted:
            return
        if self.rejected:
            [(reason, _)] = self.rejected.most_common(1)
            cause = f"{reason} ({self.examples[reason][0]})"
        else:
            cause = next(iter(self.warnings + self.format_skips()), "the input is empty")
        if self.likely_format:
            cause += f'; the input looks like the format "{self.likely_format}"'
        elif self.rejected and reason.endswith(" missing"):
            cause += f"; map other names in the settings, under [inputs.{self.mapping_section}]"
        raise InputError(f"{self.source}: nothing was accepted as {self.format}: {cause}")
