"""Item properties derived from the catalog, and similarity search over them."""
