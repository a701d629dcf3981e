"""A batch of clicks in, a batch of lists out. No I/O, no clock, no Kafka."""
