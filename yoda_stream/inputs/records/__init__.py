"""Readers of single event and catalog records, and of their values."""
