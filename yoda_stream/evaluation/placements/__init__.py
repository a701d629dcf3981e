"""`evaluate --placement`: each strategy on its own task, beside a simple baseline."""
