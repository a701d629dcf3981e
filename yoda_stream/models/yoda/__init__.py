"""`yoda`, the default algorithm."""
