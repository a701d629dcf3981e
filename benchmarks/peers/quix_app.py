"""Quix Streams at its defaults, keeping each session's items in its state and forwarding a payload.

Arguments: broker, namespace, partitions, payload bytes. It scores nothing.
"""

import sys

from quixstreams import Application

broker, namespace, _, size = sys.argv[1:]
PAYLOAD = "x" * int(size)

app = Application(
    broker, consumer_group=f"{namespace}.peer", auto_offset_reset="earliest", loglevel="ERROR"
)


def process_click(click, state):
    state.set("items", [*state.get("items", []), click["item_id"]][-200:])
    return {"ts": click["ts"], "items": PAYLOAD}


clicks = app.dataframe(app.topic(f"{namespace}.clicks"))
clicks.apply(process_click, stateful=True).to_topic(app.topic(f"{namespace}.recommendations"))
app.run()
