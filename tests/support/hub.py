"""One model's repository on loopback, with the three routes that HfFileSystem reads by."""

import contextlib
import hashlib
import io
import threading

import flask
from werkzeug.serving import make_server


@contextlib.contextmanager
def mock_hub(repository, files):
    """Serve files under the revision v1, and give the endpoint. They lie in no subfolder."""
    app = flask.Flask(__name__)

    @app.get(f"/api/models/{repository}/revision/v1")
    def about():
        return {"id": repository}

    @app.get(f"/api/models/{repository}/tree/v1")
    def tree():
        return [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]

    @app.get(f"/{repository}/resolve/v1/<name>")
    def resolve(name):
        return flask.send_file(io.BytesIO(files[name]), "application/octet-stream")

    @app.errorhandler(404)
    def absent(error):
        code = "EntryNotFound" if repository in flask.request.path else "RepoNotFound"
        return {}, 404, {"X-Error-Code": code}

    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
