"""`rules`: association rules."""
