"""Splits, metrics, and the papers' experiments."""
