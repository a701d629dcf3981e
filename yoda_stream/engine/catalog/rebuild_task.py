"""Long catalogue work, split into steps so that clicks can be served between them."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial

from yoda_stream.kernels.array_types import Int64Array

type Step = Callable[[], Sequence[Step] | None]
"""A few milliseconds of work. Any steps that it returns run before those already queued."""


class RebuildTask:
    """A queue of steps. A caller that stops before the last step must call `close`.

    Args:
        steps: The initial steps, in order.
        after_step: Called after every step.
        cleanup: Unwound when the task completes, fails or is closed.
    """

    def __init__(
        self,
        steps: Iterable[Step],
        after_step: Callable[[], None] = lambda: None,
        cleanup: ExitStack | None = None,
    ) -> None:
        self._steps = deque(steps)
        self._after_step = after_step
        self._cleanup = cleanup or ExitStack()

    def run_step(self) -> bool:
        """Run the next step, if any; return whether steps remain."""
        try:
            if self._steps:
                next_steps = self._steps.popleft()() or ()
                self._steps.extendleft(reversed(next_steps))
                self._after_step()
        except BaseException:
            self.close()
            raise
        if not self._steps:
            self.close()
        return bool(self._steps)

    def run_to_completion(self) -> None:
        """Run all remaining steps."""
        while self.run_step():
            pass

    def close(self) -> None:
        """Discard the remaining steps and any unfinished result."""
        self._steps.clear()
        self._cleanup.close()


def plan_batches(
    process: Callable[[Int64Array], Sequence[Step] | None], values: Int64Array, batch_size: int
) -> list[Step]:
    """Return a step that calls `process` for each slice of up to `batch_size` of `values`."""
    starts = range(0, len(values), batch_size)
    return [partial(process, values[start : start + batch_size]) for start in starts]
