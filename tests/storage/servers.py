"""Servers on loopback. S3 is moto's, and also the one that TSCKPT_S3_ENDPOINT names."""

import contextlib
import http.server
import io
import os
import re
import threading
from pathlib import Path

import pytest

from tsckpt._storage.remote.stores import Store

S3_SERVERS = ["moto", *filter(None, [os.getenv("TSCKPT_S3_ENDPOINT")])]


class Bucket(Store):
    """The adapter with which the mock store passes for S3, but takes one request at a time."""

    uploads_whole = copies_on_server = True


class Gate:
    """Notes a server's requests. `refusal(verb, path)` gives an error status, or None."""

    def __init__(self):
        self.requests, self.refusal = [], lambda verb, path: None
        self.reads_body_first = False  # on moto

    def status_for(self, verb, path):
        self.requests.append((verb, path))
        return self.refusal(verb, path)

    def count(self, verb):
        return sum(made == verb for made, _ in self.requests)


@contextlib.contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


def _moto(gate):
    """Beside HTTP's verbs, the gate is told of "LIST", "PART" and "COPY"."""
    moto = pytest.importorskip("moto.server")
    from werkzeug.serving import WSGIRequestHandler, make_server

    backend = moto.DomainDispatcherApplication(moto.create_backend_app)

    def app(environ, start_response):
        verb = "LIST" if "list-type" in environ["QUERY_STRING"] else environ["REQUEST_METHOD"]
        verb = "PART" if "partNumber" in environ["QUERY_STRING"] else verb
        verb = "COPY" if "HTTP_X_AMZ_COPY_SOURCE" in environ else verb
        size = int(environ.get("CONTENT_LENGTH") or 0)
        if gate.reads_body_first:
            environ["wsgi.input"] = io.BytesIO(environ["wsgi.input"].read(size))
        if status := gate.status_for(verb, environ["PATH_INFO"]):
            environ["wsgi.input"].read(size)
            start_response(f"{status} No", [("Content-Length", "0")])
            return []
        return backend(environ, start_response)

    quiet = type("Quiet", (WSGIRequestHandler,), {"log": lambda *_: None})
    return serving(make_server("127.0.0.1", 0, app, threaded=True, request_handler=quiet))


@contextlib.contextmanager
def s3_server(endpoint, gate=None):
    """Gives the storage options that reach it. It has a bucket called "tests"."""
    s3fs = pytest.importorskip("s3fs")
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        if endpoint == "moto":
            endpoint = stack.enter_context(_moto(gate or Gate()))
        options = {"endpoint_url": endpoint, "key": "test", "secret": "test"}
        s3fs.S3FileSystem(**options).mkdirs("tests", exist_ok=True)
        yield options


def web_server(folder, gate):
    """Gives the URL of the folder. The gate is told of "LIST" too."""
    pytest.importorskip("aiohttp")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=folder)

        def send_head(self):
            path = Path(self.translate_path(self.path))
            if status := gate.status_for("LIST" if path.is_dir() else self.command, self.path):
                return self.send_error(status)
            wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if not (wanted and path.is_file()):
                return super().send_head()
            part = path.read_bytes()[int(wanted[1]) : int(wanted[2]) + 1]
            self.send_response(206)
            self.send_header("Content-Length", str(len(part)))
            self.end_headers()
            return io.BytesIO(part)

        def log_message(self, *_):
            pass

    return serving(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
