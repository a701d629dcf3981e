"""The aiokafka types that occur in this package's interfaces, for other packages to import."""

from aiokafka import AIOKafkaClient as NetworkClient
from aiokafka import ConsumerRecord, TopicPartition
from aiokafka.errors import KafkaError

__all__ = ["ConsumerRecord", "KafkaError", "NetworkClient", "TopicPartition"]
