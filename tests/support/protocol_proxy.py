"""A Kafka protocol proxy on loopback, which puts a provider's limits on a real broker."""

import contextlib
import socket
import socketserver
import struct
import threading

from aiokafka.protocol.admin import ApiVersionRequest, CreateTopicsRequest, DescribeConfigsRequest
from aiokafka.protocol.fetch import FetchRequest

from yoda_stream.demo.broker import HOST

PRODUCE = 0
FETCH = 1
METADATA = 3
FIND_COORDINATOR = 10
API_VERSIONS = 18
CREATE_TOPICS = 19
DESCRIBE_CONFIGS = 32
TRANSACTION_APIS = (24, 25, 26, 28)

_SIZE = struct.Struct(">i")
_REQUEST_HEADER = struct.Struct(">hh4xh")
"""API key, API version, length of the client id."""
_CORRELATION_ID_BYTES = 4
_BATCH_HEADER = struct.Struct(">8xi9xh")
"""Length and attributes."""
_BATCH_LENGTH_END = 12
_CONTROL_FLAG = 0x20


def _get_request_class(request_type, version):
    return next(known for known in request_type._CLASSES if version == known.API_VERSION)


def _read_frame(stream):
    if len(prefix := stream.read(_SIZE.size)) < _SIZE.size:
        raise ConnectionError("closed")
    return stream.read(*_SIZE.unpack(prefix))


def _encode_address(address):
    host, port = address.split(":")
    return host.encode() + _SIZE.pack(int(port))


def _remove_trailing_markers(batches):
    start = 0
    data_end = 0
    while start + _BATCH_HEADER.size <= len(batches):
        length, attributes = _BATCH_HEADER.unpack_from(batches, start)
        start += _BATCH_LENGTH_END + length
        if not attributes & _CONTROL_FLAG:
            data_end = start
    return batches[:data_end]


class _ProxyHandler(socketserver.StreamRequestHandler):
    def handle(self):
        proxy = self.server
        with (
            contextlib.suppress(OSError),
            socket.create_connection(proxy.target.split(":")) as upstream,
            upstream.makefile("rb") as responses,
        ):
            while True:
                frame = _read_frame(self.rfile)
                key, version, client_id_bytes = _REQUEST_HEADER.unpack_from(frame)
                proxy.requests.add((key, version))
                if version > proxy.max_versions.get(key, version) or key in proxy.dropped_apis:
                    return
                body_start = _REQUEST_HEADER.size + client_id_bytes
                frame = frame[:body_start] + proxy.edit_request(key, version, frame[body_start:])
                upstream.sendall(_SIZE.pack(len(frame)) + frame)
                frame = _read_frame(responses)
                body = proxy.edit_response(key, version, frame[_CORRELATION_ID_BYTES:])
                frame = frame[:_CORRELATION_ID_BYTES] + body
                self.wfile.write(_SIZE.pack(len(frame)) + frame)


class ProtocolProxy(socketserver.ThreadingTCPServer):
    """Serves the broker at `target` at its own `address`, within a `with` block."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, target):
        super().__init__((HOST, 0), _ProxyHandler)
        self.target = target
        self.address = f"{HOST}:{self.server_address[1]}"
        self.requests = set()
        """Each (API key, version) received."""
        self.max_versions = {}
        """By API key; -1 removes the API. A later version closes the connection."""
        self.dropped_apis = set()
        """These are advertised, but close the connection."""
        self.accepts_config = lambda key, value: True
        self.hidden_configs = set()
        self.removes_trailing_markers = False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def edit_request(self, key, version, body):
        if key != CREATE_TOPICS:
            return body
        request = _get_request_class(CreateTopicsRequest, version).decode(body)
        for *_, configs in request.create_topic_requests:
            # An invalid value makes the broker itself refuse the topic.
            configs[:] = [
                (name, value if self.accepts_config(name, value) else "refused")
                for name, value in configs
            ]
        return request.encode()

    def edit_response(self, key, version, body):
        if key in (METADATA, FIND_COORDINATOR):
            return body.replace(_encode_address(self.target), _encode_address(self.address))
        if key == API_VERSIONS:
            response = _get_request_class(ApiVersionRequest, version).RESPONSE_TYPE.decode(body)
            ranges = [
                (api, lowest, min(highest, self.max_versions.get(api, highest)))
                for api, lowest, highest in response.api_versions
            ]
            response.api_versions = [entry for entry in ranges if entry[1] <= entry[2]]
        elif key == DESCRIBE_CONFIGS and self.hidden_configs:
            response_class = _get_request_class(DescribeConfigsRequest, version).RESPONSE_TYPE
            response = response_class.decode(body)
            for *_, entries in response.resources:
                entries[:] = [entry for entry in entries if entry[0] not in self.hidden_configs]
        elif key == FETCH and self.removes_trailing_markers:
            response = _get_request_class(FetchRequest, version).RESPONSE_TYPE.decode(body)
            for _, partitions in response.topics:
                partitions[:] = [
                    (*fields, _remove_trailing_markers(data or b"")) for *fields, data in partitions
                ]
        else:
            return body
        return response.encode()
