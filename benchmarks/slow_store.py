"""As much of S3 as s3fs needs, in memory and on loopback, with a delay before every answer.

    python -m benchmarks.slow_store SECONDS

It prints its port. moto copies a whole object for each range of it, which would be all that a
benchmark saw. GET /counts gives the requests and the bytes sent since it was last asked, and
to delete a key that ends in a slash deletes all below it.
"""

import itertools
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

objects, uploads = {}, {}  # an object is its tag and its parts
numbers, sent = itertools.count(), []


def size_of(key):
    return sum(map(len, objects[key][1]))


def listing(prefix, delimiter):
    files, folders = [], set()
    for key in sorted(it for it in list(objects) if it.startswith(prefix)):
        if delimiter and "/" in (rest := key.removeprefix(prefix)):
            folders.add(f"<Prefix>{escape(prefix + rest.partition('/')[0])}/</Prefix>")
        else:
            tag, size = objects[key][0], size_of(key)
            files.append(f"<Key>{escape(key)}</Key><Size>{size}</Size><ETag>{tag}</ETag>")
    entries = [f"<Contents>{it}</Contents>" for it in files]
    entries += [f"<CommonPrefixes>{it}</CommonPrefixes>" for it in sorted(folders)]
    return f"<KeyCount>{len(entries)}</KeyCount>{''.join(entries)}"


def between(parts, start, stop):
    for part in parts:
        if start < len(part) and stop > 0:
            yield memoryview(part)[max(start, 0) : stop]
        start, stop = start - len(part), stop - len(part)


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def answer(self, status=200, parts=(), tag='"0"', xml=None):
        parts = list(parts) if xml is None else [f"<Result>{xml}</Result>".encode()]
        time.sleep(self.server.delay)
        self.send_response(status)
        self.send_header("Content-Length", sum(map(len, parts)))
        self.send_header("ETag", tag)
        self.end_headers()
        sent.append(0 if self.command == "HEAD" else sum(map(self.wfile.write, parts)))

    def serve(self):
        url = urlsplit(self.path)
        key, query = unquote(url.path[1:]).partition("/")[2], dict(parse_qsl(url.query, True))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        tag = f'"{next(numbers)}"'
        if url.path == "/counts":
            self.answer(parts=[f"{len(sent)} {sum(sent)}".encode()])
            sent.clear()
        elif "list-type" in query:
            self.answer(xml=listing(query.get("prefix", ""), query.get("delimiter")))
        elif "uploads" in query:
            uploads[key] = {}
            self.answer(xml="<UploadId>1</UploadId>")
        elif "partNumber" in query:
            uploads[key][int(query["partNumber"])] = body
            self.answer(tag=tag)
        elif self.command == "POST":
            objects[key] = tag, [part for _, part in sorted(uploads.pop(key).items())]
            self.answer(xml=f"<ETag>{tag}</ETag>")
        elif self.command == "PUT":
            objects[key] = tag, [body]
            self.answer(tag=tag)
        elif self.command == "DELETE":
            for name in list(objects):
                if name == key or (key.endswith("/") and name.startswith(key)):
                    del objects[name]
            self.answer(204)
        elif key not in objects:
            self.answer(404 if key else 200)
        else:
            first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
            parts = between(objects[key][1], int(first), int(last or size_of(key)) + 1)
            self.answer(206 if last else 200, parts, objects[key][0])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def log_message(self, *arguments):
        pass


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 256
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.handle_error = lambda *_: None  # s3fs hangs up on a whole file once it has its size
    server.delay = float(sys.argv[1])
    print(server.server_port, flush=True)
    server.serve_forever()
