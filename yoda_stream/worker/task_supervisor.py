"""Background tasks whose failure stops the worker."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


class TaskSupervisor:
    """Runs background tasks, and records the first fatal error of the worker."""

    def __init__(self) -> None:
        self.failure: asyncio.Future[None] = asyncio.Future()
        """Raises the error that stops this worker."""
        self._failure_callbacks: list[Callable[[], None]] = []
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `coroutine` in the background. An exception in it stops the worker."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def add_failure_callback(self, callback: Callable[[], None]) -> None:
        """Call `callback` synchronously from `fail_worker`, before any other task can run."""
        self._failure_callbacks.append(callback)

    def fail_worker(self, error: BaseException) -> None:
        """Stop the worker because of `error`."""
        for callback in self._failure_callbacks:
            callback()
        if not self.failure.done():
            self.failure.set_exception(error)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.fail_worker(error)
