"""Where a compaction's tasks run: on local threads, or on a Dask cluster."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from yoda_stream.common.tasks import TaskRunner
from yoda_stream.errors import ModelError, SettingsError
from yoda_stream.settings import Settings

_CONNECT_TIMEOUT_S = 30


def open_runner(
    settings: Settings, job_directory: Path
) -> contextlib.AbstractContextManager[TaskRunner]:
    """Return the runner that `settings` selects. Dask's workers read files in `job_directory`."""
    if address := settings.compaction.dask_scheduler:
        return _open_dask_runner(address, job_directory)
    return TaskRunner.open_threads(settings.compaction.threads or 1)


@contextlib.contextmanager
def _open_dask_runner(address: str, job_directory: Path) -> Iterator[TaskRunner]:
    setting = f'setting "compaction.dask_scheduler": {address}'
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise SettingsError(f"{setting}: needs `pip install 'yoda-stream[dask]'`") from None
    with contextlib.ExitStack() as stack:
        try:
            client = stack.enter_context(
                Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)  # type: ignore[no-untyped-call]
            )
            client.wait_for_workers(1, _CONNECT_TIMEOUT_S)
        except (OSError, ValueError) as error:
            raise ModelError(f"{setting}: {error}") from None
        for worker, has_directory in client.run(
            Path.is_dir, job_directory, on_error="ignore"
        ).items():
            if not has_directory:
                raise SettingsError(
                    f"the Dask worker {worker} cannot see {job_directory}; mount cache_dir at the"
                    " same path on every Dask worker, and run them as this user"
                )
        # Pure tasks would be named by a hash of their arguments, which include Kafka's secrets.
        executor = client.get_executor(pure=False)
        stack.callback(executor.shutdown, wait=False)
        try:
            yield TaskRunner(executor, max(sum(client.nthreads().values()), 1), job_directory)
        except KilledWorker as error:
            raise ModelError(
                f"the Dask task {error.task} killed {error.allowed_failures + 1} workers, probably"
                " by exceeding their memory limit"
            ) from None
