"""Just enough of Azure's and Google's blob APIs, on loopback, for the real adlfs and gcsfs."""

import base64
import contextlib
import http.server
import itertools
import json
import re
import sys
from email.utils import formatdate
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.storage.servers import serving

_versions = itertools.count(1)


class Blobs(http.server.BaseHTTPRequestHandler):
    """`objects` has the bytes and version of each key. The gate is told "PART" for a part."""

    protocol_version = "HTTP/1.1"
    objects = parts = gate = None

    def handle_request(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_part = self.query.get("comp") == "block" or "upload_id" in self.query
        if status := self.gate.status_for("PART" if is_part else self.command, url.path):
            return self.reply(status)
        self.serve(url.path)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def reply_with_range(self, data, wanted, headers=()):
        start, last = map(int, re.findall(r"\d+", wanted or f"0-{len(data)}"))
        part = data[start : last + 1]
        extent = {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(data)}"}
        self.reply(206, part, extent | dict(headers))

    def store(self, key, data):
        self.objects[key] = data, next(_versions)

    def below(self, prefix):
        """Gives the keys and the folders."""
        keys = sorted(key for key in list(self.objects) if key.startswith(prefix))
        deep = {key: key.find("/", len(prefix)) for key in keys}
        return [k for k in keys if deep[k] < 0], {k[: i + 1] for k, i in deep.items() if i >= 0}

    def log_message(self, *_):
        pass


class Azure(Blobs):
    def serve(self, path):
        key, operation = unquote(path).removeprefix("/account/tests")[1:], self.query.get("comp")
        if operation == "list":
            return self.reply(200, self.listing().encode(), {"Content-Type": "application/xml"})
        if not key:
            return self.reply(200)
        if operation == "block":
            self.parts[key, self.query["blockid"]] = self.body
        elif operation == "blocklist":
            blocks = re.findall("<Latest>(.*?)<", self.body.decode())
            self.store(key, b"".join(self.parts[key, block] for block in blocks))
        elif self.command == "PUT":
            self.store(key, self.body)
        elif key not in self.objects:
            return self.reply(404, headers={"x-ms-error-code": "BlobNotFound"})
        elif self.command == "DELETE":
            del self.objects[key]
            return self.reply(202)
        else:
            data, version = self.objects[key]
            headers = {"ETag": version, "Last-Modified": formatdate(version, usegmt=True)}
            headers |= {"x-ms-blob-type": "BlockBlob", "x-ms-meta-is_directory": "false"}
            if self.command == "HEAD":
                return self.reply(200, data, headers)
            return self.reply_with_range(data, self.headers["x-ms-range"], headers)
        self.reply(201)

    def listing(self):
        keys, folders = self.below(self.query.get("prefix", ""))
        entries = [f"<BlobPrefix><Name>{escape(name)}</Name></BlobPrefix>" for name in folders]
        for key in keys:
            size = f"<Content-Length>{len(self.objects[key][0])}</Content-Length>"
            details = f"<Properties>{size}<BlobType>BlockBlob</BlobType></Properties>"
            kind = "<Metadata><is_directory>false</is_directory></Metadata>"
            entries.append(f"<Blob><Name>{escape(key)}</Name>{details}{kind}</Blob>")
        blobs = f"<Blobs>{''.join(entries)}</Blobs><NextMarker/>"
        return f'<EnumerationResults ContainerName="tests">{blobs}</EnumerationResults>'

    @staticmethod
    def options(endpoint):
        account = f"AccountName=account;AccountKey={base64.b64encode(b'test').decode()}"
        return {"connection_string": f"{account};BlobEndpoint={endpoint}/account;"}


class Google(Blobs):
    def serve(self, path):
        key, *rest = map(unquote, path.partition("/b/tests/o")[2][1:].split("/"))
        if path.startswith("/upload/"):
            return self.upload(path)
        if not key:
            keys, folders = self.below(self.query.get("prefix", ""))
            return self.reply_json({"items": list(map(self.info, keys)), "prefixes": [*folders]})
        if key not in self.objects:
            return self.reply(404)
        if self.command == "DELETE":
            del self.objects[key]
            return self.reply(204)
        if rest:  # "rewriteTo"
            self.store(rest[-1], self.objects[key][0])
            return self.reply_json({"done": True, "resource": self.info(rest[-1])})
        if self.query.get("alt") == "media":
            return self.reply_with_range(self.objects[key][0], self.headers["Range"])
        self.reply_json(self.info(key))

    def upload(self, path):
        if (number := self.query.get("upload_id")) is None:
            self.parts[number := str(next(_versions))] = [json.loads(self.body)["name"]]
            location = f"http://{self.headers['Host']}{path}?upload_id={number}"
            return self.reply(200, headers={"Location": location})
        if self.command == "DELETE":
            return self.reply(204)
        self.parts[number].append(self.body)
        key, *parts = self.parts[number]
        if self.headers["Content-Range"].endswith("/*"):
            return self.reply(308, headers={"Range": f"bytes=0-{sum(map(len, parts)) - 1}"})
        self.store(key, b"".join(parts))
        self.reply_json(self.info(key))

    def info(self, key):
        data, version = self.objects[key]
        return {"name": key, "bucket": "tests", "size": str(len(data)), "generation": str(version)}

    def reply_json(self, value):
        self.reply(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    @staticmethod
    def options(endpoint):
        return {"endpoint_url": endpoint, "token": "anon", "project": "test"}


@contextlib.contextmanager
def blob_server(kind, gate):
    """Gives the storage options that reach it. It has a bucket called "tests"."""
    handler = type("Handler", (kind,), {"objects": {}, "parts": {}, "gate": gate})
    with serving(Server(("127.0.0.1", 0), handler)) as endpoint:
        yield kind.options(endpoint)


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # as when a client gives up
            super().handle_error(request, address)
