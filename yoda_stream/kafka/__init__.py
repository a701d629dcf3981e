"""All use of Kafka. No other package imports aiokafka."""
