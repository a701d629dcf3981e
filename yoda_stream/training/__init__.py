"""One compaction: history in, a gated model out."""
