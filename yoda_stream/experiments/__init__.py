"""Experiment phases, outcomes, statistics and attribution, with no I/O and no clock."""
