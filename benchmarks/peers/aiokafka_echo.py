"""The least that a Python consumer can do: copy each click to the output. It saves nothing.

Arguments: broker, namespace; any others are ignored.
"""

import sys

import uvloop
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

broker, namespace, *_ = sys.argv[1:]


async def echo_clicks():
    consumer = AIOKafkaConsumer(
        f"{namespace}.clicks",
        bootstrap_servers=broker,
        group_id=f"{namespace}.peer",
        auto_offset_reset="earliest",
    )
    async with consumer, AIOKafkaProducer(bootstrap_servers=broker) as producer:
        topic = f"{namespace}.recommendations"
        while True:
            for records in (await consumer.getmany(timeout_ms=1000)).values():
                for record in records:
                    await producer.send(topic, record.value, record.key, record.partition)


uvloop.run(echo_clicks())
