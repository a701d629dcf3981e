"""Checks on other processes."""

import psutil


def has_exited(process):
    """Return whether the `psutil.Process` has ended, whether or not it has been reaped."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
