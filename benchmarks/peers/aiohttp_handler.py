"""The least that an aiohttp server can do: read a request's body, and return a fixed payload.

Arguments: port, payload size in bytes.
"""

import sys

import uvloop
from aiohttp import web

port, payload_bytes = map(int, sys.argv[1:])
payload = b" " * payload_bytes


async def return_payload(request):
    await request.read()
    return web.Response(body=payload, content_type="application/json")


app = web.Application()
app.router.add_post("/v1/recommendations", return_payload)
app.router.add_get("/v1/sessions/{id}/recommendations", return_payload)
loop = uvloop.new_event_loop()
web.run_app(app, host="127.0.0.1", port=port, access_log=None, print=None, loop=loop)
