"""One interface, each algorithm behind it, and the model file."""
