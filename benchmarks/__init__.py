"""Speed and memory targets, each measured beside its reference in one run."""
