"""An OAuth 2.0 issuer on loopback, which signs JWTs for the client credentials grant."""

import base64
import http.server
import json
import math
import threading
import time
import urllib.parse

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from yoda_stream.demo.broker import HOST

CLIENT_ID = "yoda"
CLIENT_SECRET = "s3cret+of/the:client"
AUDIENCE = "kafka"


def _encode_base64url(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


class _IssuerHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self._send_json(200, self.server.get_key_set())

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        form = dict(urllib.parse.parse_qsl(body.decode()))
        basic = base64.b64decode(self.headers["Authorization"].removeprefix("Basic ")).decode()
        if list(map(urllib.parse.unquote_plus, basic.split(":"))) != [CLIENT_ID, CLIENT_SECRET]:
            self._send_json(401, {"error": "invalid_client", "error_description": basic})
        elif form["grant_type"] != "client_credentials":
            self._send_json(400, {"error": "unsupported_grant_type"})
        else:
            self._send_json(200, self.server.issue_token(form))

    def _send_json(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


class TokenIssuer(http.server.ThreadingHTTPServer):
    """Serves at `url` within a `with` block. The scope `lifetime-N` yields a token for N s."""

    def __init__(self):
        super().__init__((HOST, 0), _IssuerHandler)
        self.url = f"http://{HOST}:{self.server_address[1]}/"
        self.tokens = []
        self.expiry_times = []
        self._key = rsa.generate_private_key(65537, 2048)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def get_key_set(self):
        modulus = self._key.public_key().public_numbers().n.to_bytes(self._key.key_size // 8)
        key = {"kty": "RSA", "kid": "1", "use": "sig", "e": "AQAB"}
        return {"keys": [key | {"n": _encode_base64url(modulus)}]}

    def issue_token(self, form):
        lifetime_s = int(form.get("scope", "lifetime-3600").removeprefix("lifetime-"))
        expiry_time = math.ceil(time.time()) + lifetime_s
        claims = {"sub": CLIENT_ID, "aud": form.get("audience"), "iss": self.url}
        parts = [
            {"alg": "RS256", "kid": "1"},
            claims | {"iat": int(time.time()), "exp": expiry_time},
        ]
        payload = ".".join(_encode_base64url(json.dumps(part).encode()) for part in parts)
        signature = self._key.sign(payload.encode(), padding.PKCS1v15(), hashes.SHA256())
        self.tokens.append(token := f"{payload}.{_encode_base64url(signature)}")
        self.expiry_times.append(expiry_time)
        return {"access_token": token, "token_type": "Bearer", "expires_in": lifetime_s}
