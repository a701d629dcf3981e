"""`neighbours`: nearest-neighbor collaborative filtering."""
