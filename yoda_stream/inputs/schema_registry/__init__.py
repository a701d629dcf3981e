"""Avro, Protobuf and JSON Schema in Confluent's framing. The libraries are the extra `registry`."""
