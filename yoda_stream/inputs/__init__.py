"""Readers that convert events and catalogs of each format into the canonical types."""
