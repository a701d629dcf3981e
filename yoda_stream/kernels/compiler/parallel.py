"""Compiling on several cores.

numba compiles under a lock and the GIL, and learns a kernel's signature only when it is called. So
child processes call the kernels that this process will need later, and it finds them in the cache.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

type Task = Callable[[], object]
"""A picklable function that calls kernels on small inputs, and has no other effect."""

_MAX_CHILD_COUNT = 3
"""Each takes about 400 MB."""

_pending_starts: ContextVar[list[Callable[[], None]] | None] = ContextVar("starts", default=None)


@contextlib.contextmanager
def compile_ahead(tasks: Sequence[Task]) -> Iterator[None]:
    """Share `tasks` among the other cores if the block has to compile a kernel.

    List first the tasks that the block would reach last. The children end with the block, which
    compiles whatever they have not. Within another such block, this one does nothing.
    """
    with contextlib.ExitStack() as exit_stack:
        if _pending_starts.get() is None:
            starts = [lambda: _start_children(tasks, exit_stack)]
            exit_stack.enter_context(_pending_starts.set(starts))
            exit_stack.callback(starts.clear)  # Tasks that the block created have copies.
        yield


def report_cache_miss() -> None:
    """Start the children of the enclosing `compile_ahead`, if it has not started them."""
    if starts := _pending_starts.get():
        starts.pop()()


def _start_children(tasks: Sequence[Task], exit_stack: contextlib.ExitStack) -> None:
    import joblib  # Its count, unlike that of `os`, respects a container's quota.

    child_count = min(joblib.cpu_count() - 1, _MAX_CHILD_COUNT, len(tasks))
    search_path = list(map(str, sys.path))
    code = f"import sys; sys.path[:] = {search_path!r}; import {__name__} as m; m._run_tasks()"
    for index in range(child_count):
        # This process reports a task's failure if it needs that kernel.
        with contextlib.suppress(OSError):
            child = subprocess.Popen(
                [sys.executable, "-c", code],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            exit_stack.enter_context(child)
            exit_stack.callback(child.kill)
            pickle.dump(tasks[index::child_count], child.stdin)  # type: ignore[arg-type]


def _run_tasks() -> None:
    """Run the tasks on standard input, unless it closes first: the parent has then ended."""
    tasks = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _pending_starts.set([])
    for task in tasks:
        task()
    os._exit(0)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)
