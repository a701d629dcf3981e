"""Clicks, catalogue items and the Feature Matrix: the types that all layers share."""
