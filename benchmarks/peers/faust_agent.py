"""An idiomatic Faust agent that keeps each session's items in a table and forwards a payload.

Arguments: broker, namespace, partitions, payload bytes. It scores nothing.
"""

import asyncio
import sys

import faust

broker, namespace, partitions, size = sys.argv[1:]
PAYLOAD = "x" * int(size)

asyncio.set_event_loop(asyncio.new_event_loop())
app = faust.App(
    f"{namespace}.peer",
    broker=f"kafka://{broker}",
    web_enabled=False,
    topic_partitions=int(partitions),
)
lists = app.topic(f"{namespace}.recommendations", key_type=bytes)
sessions = app.Table("sessions", default=list)


@app.agent(app.topic(f"{namespace}.clicks", key_type=bytes))
async def process_clicks(clicks):
    async for click in clicks:
        session_id = click["session_id"]
        sessions[session_id] = [*sessions[session_id], click["item_id"]][-200:]
        await lists.send(key=session_id.encode(), value={"ts": click["ts"], "items": PAYLOAD})


worker = faust.Worker(app, loglevel="error", quiet=True, loop=app.loop)
worker.spinner = None  # It would make every debug call build a log record, and slow the peer down.
worker.execute_from_commandline()
