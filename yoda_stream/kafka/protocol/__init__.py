"""Wire formats: requests, record batches, headers and the partitioner."""
