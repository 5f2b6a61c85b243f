"""As much of the Hugging Face Hub as listing and reading need, on loopback.

Like the real one it keeps small files in git and weights in Xet, and sends a client without Xet on to its storage.
"""

import hashlib
import json
import re
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import hf_xet

TOKEN = "hf_standInTokenForTests"
LARGE = (".onnx", ".gguf", ".safetensors", ".data", ".bin")
XET_CHUNK = 2**16
_REPO = r"(?P<repo>[^/]+(?:/[^/]+)??)"
_INFO = re.compile(rf"/api/models/{_REPO}(?:/revision/(?P<revision>[^/]+))?")
_FILE = re.compile(rf"/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<name>.+)")


class File:
    def __init__(self, name, path):
        self.name, self.path, self.size = name, path, path.stat().st_size
        self.is_large = name.endswith(LARGE) and self.size > 0

    @cached_property
    def digest(self):
        start = hashlib.sha256() if self.is_large else hashlib.sha1(b"blob %d\0" % self.size)
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, lambda: start).hexdigest()

    @cached_property
    def xet_hash(self):
        return hf_xet.hash_files([str(self.path)])[0].hash

    def sibling(self, name):
        if not self.is_large:
            return {"rfilename": name, "size": self.size, "blobId": self.digest}
        lfs = {"sha256": self.digest, "size": self.size, "pointerSize": 130}
        return {"rfilename": name, "size": self.size, "blobId": "0" * 40, "lfs": lfs}


@dataclass
class Repository:
    revisions: dict = field(default_factory=dict)
    """For each branch and each commit, the commit and its files."""
    access: str = "public"
    """Or `private`, or `gated`, which anybody may list."""


class HubStandIn:
    def __init__(self, delay=0.0):
        self.delay = delay
        self.repositories = {}
        self.stored = {}
        self.requests = []
        self.downloads = []
        """The files that were sent whole."""
        self.sent = Counter()
        """The bytes of each file that were sent by range."""
        self.tokens_at_storage = []
        self.status = None
        """If set, the answer to every request."""
        self.faults = {}
        """For a part of a path, what happens to its next requests: a status, `short`, `damaged`, `whole` or `stall`."""
        self.closed = threading.Event()
        self._folder = tempfile.TemporaryDirectory()
        self._servers = [_Server(self), _Server(self)]
        self.url, self.storage_url = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)

    def close(self):
        self.closed.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()
        self._folder.cleanup()

    def publish(self, repo, folder, revision="main", access="public", copy=True, **extra):
        """Make a folder's files a commit of the repository, and return the commit."""
        paths = {
            path.relative_to(folder).as_posix(): path for path in sorted(Path(folder).rglob("*")) if path.is_file()
        }
        contents = {name: path.read_bytes() for name, path in paths.items() if copy} | extra
        own = Path(tempfile.mkdtemp(dir=self._folder.name))
        for index, (name, data) in enumerate(contents.items()):
            paths[name] = own / str(index)
            paths[name].write_bytes(data)
        files = {name: File(f"{repo}/{name}", path) for name, path in paths.items()}
        commit = hashlib.sha1(repr([(name, file.digest) for name, file in files.items()]).encode()).hexdigest()
        repository = self.repositories.setdefault(repo, Repository(access=access))
        repository.revisions[revision] = repository.revisions[commit] = (commit, files)
        return commit


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.hub = hub
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        hub = self.hub = self.server.hub
        if hub.closed.is_set():
            raise ConnectionError
        path = urlsplit(self.path).path
        hub.requests.append(path)
        time.sleep(hub.delay)
        self.fault = next((faults.pop(0) for part, faults in hub.faults.items() if part in path and faults), hub.status)
        if self.fault == "stall":
            hub.closed.wait()
            raise ConnectionError
        if isinstance(self.fault, int):
            return self.answer(self.fault, f"refused {self.headers.get('Authorization')}".encode())
        match path.split("/")[1:]:
            case [*_, "xet-read-token", _]:
                grant = {"Cas-Url": hub.storage_url, "Access-Token": "granted", "Token-Expiration": 2**32}
                body = {"casUrl": hub.storage_url, "accessToken": "granted", "exp": 2**32}
                return self.answer(200, body, {f"X-Xet-{name}": value for name, value in grant.items()})
            case ["v1", "reconstructions", name]:
                return self.reconstruction(hub.stored[name])
            case ["xorbs", name, part]:
                return self.xorb(hub.stored[name], int(part))
            case ["storage", name]:
                hub.tokens_at_storage += self.headers.get_all("Authorization", [])
                return self.contents(hub.stored[name], {})
        asked = _INFO.fullmatch(path) or _FILE.fullmatch(path)
        return self.repository(asked) if asked else self.answer(404, {})

    do_HEAD = do_GET

    def repository(self, asked):
        repository = self.hub.repositories.get(asked["repo"])
        is_known_user = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if repository is None or (repository.access == "private" and not is_known_user):
            return self.refuse(401, "RepoNotFound")
        if (found := repository.revisions.get(unquote(asked["revision"] or "main"))) is None:
            return self.refuse(404, "RevisionNotFound")
        commit, files = found
        if asked.re is _INFO:
            detailed = "blobs=true" in self.path.lower()
            siblings = [file.sibling(name) if detailed else {"rfilename": name} for name, file in files.items()]
            return self.answer(200, {"id": asked["repo"], "sha": commit, "siblings": siblings})
        if repository.access == "gated" and not is_known_user:
            return self.refuse(401, "GatedRepo")
        if (file := files.get(unquote(asked["name"]))) is None:
            return self.refuse(404, "EntryNotFound", {"X-Repo-Commit": commit})
        if not file.is_large:
            return self.contents(file, {"X-Repo-Commit": commit, "ETag": f'"{file.digest}"'})
        self.hub.stored[file.xet_hash] = file
        headers = {
            "Location": f"{self.hub.storage_url}/storage/{file.xet_hash}",
            "X-Repo-Commit": commit,
            "X-Linked-ETag": f'"{file.digest}"',
            "X-Linked-Size": file.size,
            "X-Xet-Hash": file.xet_hash,
            "X-Xet-Refresh-Route": f"{self.hub.url}/api/models/{asked['repo']}/xet-read-token/{commit}",
        }
        return self.answer(302, b"", headers)

    def asked_range(self, size):
        found = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        return found and (int(found[1]), min(size, int(found[2] or size) + 1))

    def contents(self, file, headers):
        span = self.fault != "whole" and self.asked_range(file.size)
        start, stop = span or (0, file.size)
        if span:
            headers = {**headers, "Content-Range": f"bytes {start}-{stop - 1}/{file.size}"}
            self.hub.sent[file.name] += stop - start
        elif self.command == "GET":
            self.hub.downloads.append(file.name)
        self.start(206 if span else 200, stop - start, headers)
        if self.command != "GET" or start == stop:
            return
        if self.fault == "damaged":
            self.wfile.write(bytes(stop - start))
            return
        self.close_connection = self.fault == "short"
        with file.path.open("rb") as stream:
            self.connection.sendfile(stream, start, stop - start - self.close_connection)

    def reconstruction(self, file):
        """Tell which xorbs hold a range. Each holds 256 chunks, and a chunk has a header of 8 bytes."""
        start, stop = self.asked_range(file.size) or (0, file.size)
        if start >= file.size:
            return self.answer(416, {})
        if start == 0:
            self.hub.downloads.append(file.name)
        terms, places = [], {}
        xorb_bytes = 256 * XET_CHUNK
        for part in range(start // xorb_bytes, -(-stop // xorb_bytes)):
            length = min(xorb_bytes, file.size - part * xorb_bytes)
            chunks = {"start": 0, "end": -(-length // XET_CHUNK)}
            name = hashlib.sha256(f"{file.xet_hash}{part}".encode()).hexdigest()
            terms.append({"hash": name, "unpacked_length": length, "range": chunks})
            url = f"{self.hub.storage_url}/xorbs/{file.xet_hash}/{part}"
            places[name] = [
                {"range": chunks, "url": url, "url_range": {"start": 0, "end": length + 8 * chunks["end"] - 1}}
            ]
        return self.answer(200, {"offset_into_first_range": start % xorb_bytes, "terms": terms, "fetch_info": places})

    def xorb(self, file, part):
        with file.path.open("rb") as stream:
            stream.seek(part * 256 * XET_CHUNK)
            chunks = [chunk for _ in range(256) if (chunk := stream.read(XET_CHUNK))]
        if self.fault == "damaged":
            chunks = [bytes(len(chunk)) for chunk in chunks]
        # A version and the stored length, then no compression and the length.
        self.answer(206, b"".join(2 * (b"\0" + len(chunk).to_bytes(3, "little")) + chunk for chunk in chunks))

    def refuse(self, status, code, headers=()):
        self.answer(status, {}, {"X-Error-Code": code, **dict(headers)})

    def start(self, status, length, headers):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": length}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def answer(self, status, body, headers=()):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.start(status, len(data), headers)
        if self.command == "GET":
            self.wfile.write(data)
