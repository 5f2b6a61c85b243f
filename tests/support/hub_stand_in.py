"""As much of the Hugging Face Hub as listing and downloading need, on loopback."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

TOKEN = "hf_standInTokenForTests"
_INFO = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)(?:/revision/(?P<revision>[^/]+))?")
_FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")


@dataclass
class Repository:
    revisions: dict = field(default_factory=dict)
    """For each branch and each commit, the commit and its files."""
    access: str = "public"
    """Or `private`, or `gated`, which anybody may list."""


class HubStandIn:
    def __init__(self):
        self.repositories = {}
        self.requests = []
        self.downloads = []
        self.status = None
        """If set, the answer to every request."""
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def publish(self, repo, folder, revision="main", access="public", **extra):
        """Make a folder's files a commit of the repository, and return the commit."""
        paths = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths} | extra
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        repository = self.repositories.setdefault(repo, Repository(access=access))
        repository.revisions[revision] = repository.revisions[commit] = (commit, files)
        return commit


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server.hub
        path = urlsplit(self.path).path
        hub.requests.append(path)
        asked = _INFO.fullmatch(path) or _FILE.fullmatch(path)
        if hub.status or not asked:
            return self.answer(hub.status or 404, f"refused {self.headers.get('Authorization')}".encode())
        repository = hub.repositories.get(asked["repo"])
        is_known_user = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if repository is None or (repository.access == "private" and not is_known_user):
            return self.refuse(401, "RepoNotFound")
        if (found := repository.revisions.get(unquote(asked["revision"] or "main"))) is None:
            return self.refuse(404, "RevisionNotFound")
        commit, files = found
        if asked.re is _INFO:
            info = {"id": asked["repo"], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, json.dumps(info).encode())
        if repository.access == "gated" and not is_known_user:
            return self.refuse(401, "GatedRepo")
        name = unquote(asked["name"])
        if name not in files:
            return self.refuse(404, "EntryNotFound")
        if self.command == "GET":
            hub.downloads.append(f"{asked['repo']}/{name}")
        etag = hashlib.sha1(files[name]).hexdigest()
        return self.answer(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{etag}"'})

    do_HEAD = do_GET

    def refuse(self, status, code):
        self.answer(status, b"{}", {"X-Error-Code": code})

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
