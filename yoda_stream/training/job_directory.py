"""The private directory of one training job, under `cache_dir`."""

import contextlib
import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "job-"
_LOCK_FILE = "lock"


@contextlib.contextmanager
def open_job_directory(parent: Path) -> Iterator[Path]:
    """Yield a new directory in `parent`, which is locked until it is removed at the end.

    Unlocked ones are removed first: their jobs were killed together with their supervisors.
    """
    for lock_path in parent.glob(f"{_PREFIX}*/{_LOCK_FILE}"):
        with contextlib.suppress(OSError), lock_path.open("r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock_path.parent, ignore_errors=True)
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as name,
        Path(name, f"new-{_LOCK_FILE}").open("wb") as lock,
    ):
        fcntl.flock(lock, fcntl.LOCK_EX)
        Path(lock.name).rename(Path(name, _LOCK_FILE))  # No other job sees it unlocked.
        yield Path(name)
