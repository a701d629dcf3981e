"""Runs pure functions as tasks: in the caller, on local threads, or in other processes."""

import collections
import contextlib
import mmap
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from yoda_stream.common.spill import iterate_chunks, write_named_file

_BUFFER_ALIGNMENT = 64
_PENDING_TASKS_PER_WORKER = 2


class Shared[Value](Protocol):
    """A large argument of tasks, which must not modify it."""

    def load(self) -> Value:
        """Return the value."""


@dataclass(frozen=True)
class _SharedReference[Value]:
    value: Value

    def load(self) -> Value:
        return self.value


@dataclass(frozen=True)
class _SharedFile:
    """A pickle whose arrays are out of band. `spans` locates it, then them, in the file `path`."""

    path: Path
    spans: list[slice]

    def load(self) -> Any:
        with self.path.open("rb") as file:
            # Copy-on-write makes the arrays writable, so that no kernel compiles a second time.
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY, trackfd=False)
        stream, *buffers = (memoryview(mapping)[span] for span in self.spans)
        return pickle.loads(stream, buffers=buffers)


@dataclass(frozen=True)
class TaskRunner:
    """Submits module-level functions whose results depend only on their arguments."""

    executor: Executor | None = None
    """`None` runs each task in the caller, when it is submitted."""
    worker_count: int = 1
    """How many tasks `executor` runs at a time."""
    shared_directory: Path | None = None
    """For an `executor` of other processes: a private directory that they all can read.

    Its owner deletes it after the run.
    """

    @property
    def is_distributed(self) -> bool:
        """Whether `map` runs its tasks in other processes."""
        return self.shared_directory is not None

    @classmethod
    @contextlib.contextmanager
    def open_threads(cls, thread_count: int) -> Iterator[Self]:
        """Yield a runner with `thread_count` local threads."""
        if thread_count == 1:
            yield cls()
            return
        executor = ThreadPoolExecutor(thread_count, "task")
        try:
            yield cls(executor, thread_count)
        finally:
            executor.shutdown(cancel_futures=True)

    def submit[**Parameters, Result](
        self,
        function: Callable[Parameters, Result],
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Future[Result]:
        """Return the future of `function(*args, **kwargs)`, which runs in this process.

        It is for steps that cannot be split: on a cluster they would set a worker's peak memory.
        """
        if self.executor and not self.is_distributed:
            return self.executor.submit(function, *args, **kwargs)
        future: Future[Result] = Future()
        future.set_result(function(*args, **kwargs))
        return future

    def map[Argument, Result](
        self, function: Callable[[Argument], Result], arguments: Iterable[Argument]
    ) -> Iterator[Result]:
        """Yield `function` of each of `arguments` in order, holding few results at a time."""
        if self.executor is None:
            yield from map(function, arguments)
            return
        max_pending = _PENDING_TASKS_PER_WORKER * self.worker_count
        pending: collections.deque[Future[Result]] = collections.deque()
        for argument in arguments:
            pending.append(self.executor.submit(function, argument))
            if len(pending) == max_pending:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def prefetch_values[Value](self, values: Iterator[Value]) -> Iterator[Value]:
        """Yield `values`, none of which is `None`; a local thread produces each one in advance."""
        if self.executor is None:
            yield from values
            return
        future = self.submit(_take_next, values)
        while (value := future.result()) is not None:
            future = self.submit(_take_next, values)
            yield value

    def share_value[Value](self, value: Value) -> Shared[Value]:
        """Return a handle to `value` that is small when pickled. Other processes map its arrays."""
        if self.shared_directory is None:
            return _SharedReference(value)
        buffers: list[pickle.PickleBuffer] = []
        stream = pickle.dumps(value, pickle.HIGHEST_PROTOCOL, buffer_callback=buffers.append)
        arrays: list[Any] = [np.frombuffer(stream, np.uint8)]
        arrays += [buffer.raw().obj for buffer in buffers]
        byte_count = sum(array.nbytes for array in arrays)
        with write_named_file(self.shared_directory, byte_count) as (path, file):
            spans = []
            for array in arrays:
                start = file.tell()
                file.writelines(iterate_chunks(array))
                spans.append(slice(start, file.tell()))
                file.write(bytes(-file.tell() % _BUFFER_ALIGNMENT))
        return _SharedFile(path, spans)


def _take_next[Value](values: Iterator[Value]) -> Value | None:
    return next(values, None)


SERIAL_RUNNER = TaskRunner()
