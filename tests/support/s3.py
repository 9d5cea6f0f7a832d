"""moto's S3 on loopback, behind a layer that notes each request and can fail or hold it.

It refuses to start where there is any network but loopback, and sets dummy keys.
"""

import logging
import os
import socket
import threading
from typing import NamedTuple

from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server

BUCKET = "bucket"
CODES = {403: "AccessDenied", 404: "NoSuchKey", 500: "InternalError", 503: "SlowDown"}


class Request(NamedTuple):
    method: str
    key: str
    query: str
    range: str

    @property
    def changes(self):
        return self.method in ("PUT", "POST", "DELETE")

    @property
    def length(self):
        """How many bytes a ranged read asks for."""
        first, _, last = self.range.removeprefix("bytes=").partition("-")
        return int(last) + 1 - int(first) if self.range else 0


class MockS3:
    """`fault(request)` may wait, and returns None, a status to fail with, or "cut"."""

    def __init__(self):
        if [name for _, name in socket.if_nameindex()] != ["lo"]:
            raise SystemExit("run this in a network namespace that has only loopback")
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.requests, self.fault = [], lambda request: None
        self._moto, self._lock = create_backend_app("s3"), threading.Lock()
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        for name in [it for it in os.environ if it.startswith(("AWS_", "FSSPEC_"))]:
            del os.environ[name]
        os.environ.update(
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{self._server.server_port}",
            AWS_ACCESS_KEY_ID="dummy",
            AWS_SECRET_ACCESS_KEY="dummy",
            AWS_DEFAULT_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
            AWS_CONFIG_FILE=os.devnull,
            AWS_SHARED_CREDENTIALS_FILE=os.devnull,
            AWS_MAX_ATTEMPTS="2",
            NO_PROXY="*",
        )

    def _serve(self, environ, respond):
        key = environ["PATH_INFO"].removeprefix(f"/{BUCKET}").lstrip("/")
        method, query = environ["REQUEST_METHOD"], environ["QUERY_STRING"]
        self.requests.append(request := Request(method, key, query, environ.get("HTTP_RANGE", "")))
        fault = self.fault(request)
        if fault in CODES:
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            body = f"<Error><Code>{CODES[fault]}</Code><Message>injected</Message></Error>"
            respond(f"{fault} Injected", [("Content-Length", str(len(body)))])
            return [] if method == "HEAD" else [body.encode()]
        with self._lock:  # moto is not safe for threads
            body = b"".join(self._moto(environ, respond))
        return [body[: len(body) // 2] if fault == "cut" else body]

    def close(self):
        self._server.shutdown()
