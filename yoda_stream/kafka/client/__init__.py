"""Connections, fetching, producing and group membership."""
