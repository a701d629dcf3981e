"""Retrieval, features and ranking for a trained `yoda` model."""
