"""A TCP forwarder on loopback, which stands for a load balancer in front of the brokers."""

import contextlib
import socket
import socketserver
import threading

from yoda_stream.demo.broker import HOST


def copy_stream(source, destination):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            destination.sendall(data)
    with contextlib.suppress(OSError):
        destination.shutdown(socket.SHUT_RDWR)


class ForwardingHandler(socketserver.BaseRequestHandler):
    """Relays one connection to the server's `target`."""

    def handle(self):
        host, port = self.server.target.split(":")
        with contextlib.suppress(OSError), socket.create_connection((host, port)) as upstream:
            threading.Thread(target=copy_stream, args=(upstream, self.request), daemon=True).start()
            copy_stream(self.request, upstream)


@contextlib.contextmanager
def open_forwarder():
    """Yield a server that forwards from its `address` to its `target`, which the caller sets."""
    with socketserver.ThreadingTCPServer((HOST, 0), ForwardingHandler) as server:
        server.daemon_threads = True
        server.address = f"{HOST}:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
