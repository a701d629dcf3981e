"""The profiles that a worker holds, and their exchange with other partitions."""
