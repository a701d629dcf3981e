"""`bought_together`: the items that complete a basket."""
