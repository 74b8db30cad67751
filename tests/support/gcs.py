"""An emulator of Cloud Storage's JSON API, for gcsfs, TensorStore and Google's own client. It has one bucket, `bucket`.

The emulators on PyPI lack the preconditions on generations with which TensorStore commits. As a program, this serves
the machines of `tests.support.network`.
"""

import base64
import contextlib
import hashlib
import http.server
import itertools
import json
import re
import sys
import threading
from dataclasses import dataclass
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import google_crc32c

_ROUTE = re.compile(r"(?P<api>/upload|/download)?/storage/v1/b/(?P<bucket>[^/]+)(?P<objects>/o)?(?:/(?P<rest>.*))?")
_TIME = "2026-01-01T00:00:00.000Z"


def environment(address):
    """The variables that send every client to the emulator, also with their questions to the metadata server."""
    url = f"http://{address}"
    return {
        **dict.fromkeys(["STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"], url),
        **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], address),
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # zonal and hierarchical buckets speak gRPC
        "NO_GCE_CHECK": "true",
        "GOOGLE_CLOUD_PROJECT": "tests",
        "CLOUDSDK_CONFIG": "/nonexistent",  # so that a developer's own login is not used
    }


@dataclass
class Stored:
    name: str
    data: bytes
    generation: int

    def describe(self):
        hashes = {"md5Hash": hashlib.md5(self.data).digest(), "crc32c": google_crc32c.Checksum(self.data).digest()}
        return {
            **{"kind": "storage#object", "bucket": "bucket", "name": self.name, "size": str(len(self.data))},
            **{"generation": str(self.generation), "metageneration": "1", "timeCreated": _TIME, "updated": _TIME},
            **{name: base64.b64encode(digest).decode() for name, digest in hashes.items()},
        }


class Refusal(Exception):
    """Its argument is an HTTP status."""


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def serve(self):
        url = urlsplit(self.path)
        self.query, self.body = dict(parse_qsl(url.query)), self.rfile.read(int(self.headers["Content-Length"] or 0))
        try:
            with self.server.lock:
                status, body, headers = self.answer(_ROUTE.fullmatch(url.path))
        except Refusal as refusal:
            (status,), headers = refusal.args, {}
            body = b"" if status == 304 else {"error": {"code": status, "message": http.HTTPStatus(status).phrase}}
        if isinstance(body, dict):
            body, headers = json.dumps(body).encode(), headers | {"Content-Type": "application/json"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def answer(self, route):
        if not route or route["bucket"] != "bucket":
            raise Refusal(403 if route and route["bucket"] == "forbidden" else 404)
        if route["api"] == "/upload":
            return self.upload()
        if not route["objects"]:
            return 200, {"kind": "storage#bucket", "name": "bucket", "timeCreated": _TIME}, {}
        if not route["rest"]:
            return 200, self.listing(), {}
        name, verb, *destination = *map(unquote, route["rest"].split("/")), ""
        stored = self.find(name)
        if stored is None:
            raise Refusal(404)
        if self.command == "DELETE" or verb == "moveTo":
            del self.server.objects[name]
        if verb:
            copy = self.store(destination[-2], stored.data)
            return 200, {"done": True, "resource": copy} if verb == "rewriteTo" else copy, {}
        if self.command == "DELETE":
            return 204, b"", {}
        return self.download(stored) if self.query.get("alt") == "media" else (200, stored.describe(), {})

    def find(self, name):
        stored = self.server.objects.get(name)
        generation = str(stored.generation if stored else 0)
        if self.query.get("ifGenerationMatch", generation) != generation and (stored or self.command != "GET"):
            raise Refusal(412)
        if stored and self.query.get("ifGenerationNotMatch") == generation:
            raise Refusal(304)
        return stored

    def store(self, name, data):
        stored = self.server.objects[name] = Stored(name, data, next(self.server.numbers))
        return stored.describe()

    def listing(self):
        prefix, delimiter = self.query.get("prefix", ""), self.query.get("delimiter")
        items, prefixes = [], set()
        for name, stored in sorted(self.server.objects.items()):
            is_in_range = self.query.get("startOffset", "") <= name < (self.query.get("endOffset") or "\U0010ffff")
            if name.startswith(prefix) and is_in_range:
                if delimiter and delimiter in name[len(prefix) :]:
                    prefixes.add(name[: name.index(delimiter, len(prefix)) + 1])
                else:
                    items.append(stored.describe())
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}

    def download(self, stored):
        headers, size = {"x-goog-generation": stored.generation, "x-goog-metageneration": 1}, len(stored.data)
        if not self.headers["Range"]:
            return 200, stored.data, headers
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        start, stop = (int(first), min(size, int(last or size) + 1)) if first else (max(0, size - int(last)), size)
        if start >= size:
            raise Refusal(416)
        return 206, stored.data[start:stop], headers | {"Content-Range": f"bytes {start}-{stop - 1}/{size}"}

    def upload(self):
        if "upload_id" in self.query:
            return self.continue_upload()
        name, data = self.query.get("name"), self.body
        if self.query["uploadType"] == "resumable":
            name, key = name or json.loads(data)["name"], str(next(self.server.numbers))
            self.server.uploads[key] = name, bytearray()
            path = f"/upload/storage/v1/b/bucket/o?uploadType=resumable&name={quote(name)}&upload_id={key}"
            return 200, b"", {"Location": f"http://{self.headers['Host']}{path}"}
        if self.query["uploadType"] == "multipart":
            boundary = b"--" + self.headers.get_param("boundary").encode()
            newline = b"\r\n" if data.lstrip().startswith(boundary + b"\r") else b"\n"
            metadata, data = (
                part.partition(2 * newline)[2].removesuffix(newline) for part in data.split(boundary)[1:3]
            )
            name = name or json.loads(metadata)["name"]
        self.find(name)
        return 200, self.store(name, data), {}

    def continue_upload(self):
        name, data = self.server.uploads[self.query["upload_id"]]
        data += self.body
        if self.headers["Content-Range"].endswith("/*"):
            return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"}
        return 200, self.store(name, bytes(data)), {}

    def log_message(self, *args):
        pass


class Emulator(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, ip="127.0.0.1", port=0):
        super().__init__((ip, port), Handler)
        self.objects, self.uploads, self.numbers, self.lock = {}, {}, itertools.count(1), threading.Lock()
        self.env = environment(f"{ip}:{self.server_port}")

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # as when a worker is killed
            super().handle_error(request, client_address)

    def names(self, folder):
        """What the folder holds, as `os.listdir` would give it."""
        inside = (name.removeprefix(f"{folder}/") for name in list(self.objects) if name.startswith(f"{folder}/"))
        return sorted({name.partition("/")[0] for name in inside} - {""})

    def copy_out(self, folder, directory):
        for name, stored in list(self.objects.items()):
            if name.startswith(f"{folder}/") and not name.endswith("/"):
                (path := directory / name.removeprefix(f"{folder}/")).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(stored.data)


@contextlib.contextmanager
def emulator():
    with Emulator() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


if __name__ == "__main__":
    server = Emulator(sys.argv[1], int(sys.argv[2]))
    print("ready", flush=True)
    server.serve_forever()
