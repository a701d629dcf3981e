"""`yoda-paper`: Yoda by the formulas of Shahabi et al. 2001."""
