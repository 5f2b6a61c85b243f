"""As much of GitHub's API as the Action uses, on loopback, with faults on demand."""

import json
import re
import ssl
import threading
from dataclasses import dataclass, field
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from urllib.parse import parse_qsl, urlsplit

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

BOT = "github-actions[bot]"
TOKEN = "stand-in-token-for-tests"


@dataclass
class Fault:
    """Answers the next `times` matching requests with `status`: a number, `hang`, `trickle` or `drop`."""

    request: str
    status: int | str
    times: int = 1_000
    message: str = "Server Error"
    headers: dict = field(default_factory=dict)
    stored: bool = False
    """The request takes effect all the same."""


class StandIn:
    def __init__(self):
        self.comments, self.files, self.pulls, self.faults, self.requests = [], [], [], [], []
        self.login = BOT
        self.prefix = ""
        self._scheme = "http"
        self.closing = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.github = self
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def use_own_certificate(self, folder):
        """Serve HTTPS with a self-signed certificate, and give that certificate's path."""
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name.from_rfc4514_string("CN=stand-in")
        builder = x509.CertificateBuilder(name, name, key.public_key(), 1, datetime(2020, 1, 1), datetime(2100, 1, 1))
        address = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
        certificate = builder.add_extension(address, critical=False).sign(key, SHA256())
        path = folder / "stand-in.pem"
        private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        path.write_bytes(certificate.public_bytes(Encoding.PEM) + private)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(path)
        self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self._scheme = "https"
        return path

    @property
    def url(self):
        return f"{self._scheme}://127.0.0.1:{self._server.server_port}{self.prefix}"

    @property
    def bodies(self):
        return [comment["body"] for comment in self.comments]

    @property
    def writes(self):
        return [request for request in self.requests if not request.startswith("GET") and "graphql" not in request]

    def add_comment(self, body, login, pull=7):
        number = 1 + max((comment["id"] for comment in self.comments), default=0)
        self.comments.append({"id": number, "body": body, "user": login and {"login": login}, "pull": pull})
        return self.comments[-1]

    def answer(self, verb, path, query, body):
        if path == self.prefix.removesuffix("/v3") + "/graphql":
            return 200, {"data": {"viewer": {"login": self.login}}}
        if path == f"{self.prefix}/user":
            if self.login.endswith("[bot]"):
                return 403, {"message": "Resource not accessible by integration"}
            return 200, {"login": self.login}
        route = f"{verb} {path.replace(f'{self.prefix}/repos/team/models/', '', 1)}"
        if len(body.get("body", "").encode()) > 65_536:
            return 422, {"message": "Body is too long (maximum is 65536 characters)"}
        if match := re.fullmatch(r"GET issues/(\d+)/comments", route):
            return 200, [comment for comment in self.comments if comment["pull"] == int(match[1])]
        if match := re.fullmatch(r"POST issues/(\d+)/comments", route):
            return 201, self.add_comment(body["body"], self.login, int(match[1]))
        if match := re.fullmatch(r"(PATCH|DELETE) issues/comments/(\d+)", route):
            comment = next(comment for comment in self.comments if comment["id"] == int(match[2]))
            if verb == "DELETE":
                self.comments.remove(comment)
            comment.update(body)
            return 200, comment
        if re.fullmatch(r"GET pulls/\d+/files", route):
            return 200, self.files[:3000]
        if re.fullmatch(r"GET compare/\w+\.\.\.\w+", route):
            return 200, {"files": self.files[:300]}
        if re.fullmatch(r"GET commits/\w+/pulls", route):
            return 200, self.pulls
        if route == "GET pulls":
            return 200, [pull for pull in self.pulls if pull["state"] == query.get("state", "open")]
        return 404, {"message": "Not Found"}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def serve(self):
        github, url = self.server.github, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length") or 0)) or "{}")
        request = f"{self.command} {url.path}"
        github.requests.append(request)
        if self.headers.get("Authorization") != f"token {TOKEN}":
            return self.send(401, {"message": "Bad credentials"})
        if fault := next((f for f in github.faults if f.times and re.search(f.request, request)), None):
            fault.times -= 1
            if fault.stored:
                github.answer(self.command, url.path, query, body)
            return self.fail(fault)
        status, data = github.answer(self.command, url.path, query, body)
        headers = {}
        if isinstance(data, list):
            size, page = min(int(query.get("per_page", 30)), 100), int(query.get("page", 1))
            if len(data) > size * page:
                headers["Link"] = f'<https://elsewhere.invalid{url.path}?per_page={size}&page={page + 1}>; rel="next"'
            data = data[size * (page - 1) : size * page]
        return self.send(status, data, headers)

    do_GET = do_POST = do_PATCH = do_DELETE = serve

    def fail(self, fault):
        closing = self.server.github.closing
        if fault.status == "hang":
            closing.wait()
        elif fault.status == "trickle":
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            while not closing.wait(0.05):
                self.wfile.write(b" ")
        elif fault.status != "drop":
            self.send(fault.status, {"message": fault.message}, fault.headers)

    def send(self, status, data, headers=None):
        payload = json.dumps(data).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(payload), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(payload)
