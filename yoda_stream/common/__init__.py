"""Logging, progress, metrics and child processes, for every other package."""
