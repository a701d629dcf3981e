"""Mappings and parsers specific to each tracker, product feed and change-data format."""
