"""Every use of Faust's private API. `tests/worker/test_faust_compat.py` checks its contract."""

import faust


class StatelessApp(faust.App):
    """A Faust app that creates no data directory and does not wait for table recovery."""

    def _create_directories(self) -> None:
        pass

    async def _wait_for_table_recovery_completed(self) -> bool:
        return False  # Faust reads the result as "stopped while waiting".
