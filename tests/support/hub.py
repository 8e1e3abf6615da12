"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_LISTING = re.compile(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?")
_FILE = re.compile(r"/(storage/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


@dataclass(frozen=True)
class Transfer:
    file: str
    start: int


class Hub:
    """Serves repositories from memory. Point HF_ENDPOINT at `url`."""

    def __init__(self):
        self.requests = []  # Every path asked for.
        self.transfers = []
        self.tokens = {}  # Gated repositories, and the token that opens each.
        self.bytes_per_response = None  # The connection drops after this many.
        self.bytes_left = None  # No more than this many are sent in all.
        self.honours_ranges = True
        self.corrupts = False
        self.longest_range = None  # A request for more, or for no range, is refused.
        self.troubles = []  # Each is the next answer: a status and headers, or None for no trouble.
        self.is_down = False  # It closes every connection without a word.
        self._commits = {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def publish(self, repository, files, branch="main"):
        """`files` maps names to bytes, or is a folder."""
        if not isinstance(files, dict):
            paths = (path for path in files.rglob("*") if path.is_file())
            files = {path.relative_to(files).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        revisions = self._commits.setdefault(repository.lower(), {})
        revisions[branch] = revisions[commit] = (commit, files)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.is_down:
            return None
        if hub.troubles and (trouble := hub.troubles.pop(0)):
            return self._reply(*trouble)
        if match := _LISTING.fullmatch(path):
            (repository, revision), stored, name = match.groups(), None, None
        elif match := _FILE.fullmatch(path):
            stored, repository, revision, name = match.groups()
        else:
            return self._reply(404)
        if repository.lower() not in hub._commits:
            return self._reply(404, {"X-Error-Code": "RepoNotFound"})
        if (found := hub._commits[repository.lower()].get(revision or "main")) is None:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = found
        if name is None:
            siblings = [{"rfilename": file} for file in files]
            listing = {"id": repository, "sha": commit, "siblings": siblings}
            return self._reply(200, body=json.dumps(listing).encode())
        token = hub.tokens.get(repository)
        if token and self.headers.get("Authorization") != f"Bearer {token}":
            return self._reply(403, {"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self._reply(404, {"X-Error-Code": "EntryNotFound"})
        if not stored:  # The hub redirects to where a file is stored.
            return self._reply(307, {"Location": f"/storage{self.path}"})
        return self._send_file(hub, commit, name, files[name])

    do_HEAD = do_GET

    def _send_file(self, hub, commit, name, data):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if self.command == "HEAD":
            return self._reply(200, headers, data)
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        ranged = asked and hub.honours_ranges
        start, end = (int(asked[1]), int(asked[2] or len(data)) + 1) if ranged else (0, len(data))
        is_a_look = asked and asked[0] == "bytes=0-65535"  # at what kind of file it is
        if not is_a_look:
            if hub.longest_range and end - start > hub.longest_range:
                return self._reply(400)
            hub.transfers.append(Transfer(name, start))
        if ranged:
            headers["Content-Range"] = f"bytes {start}-{min(end, len(data)) - 1}/{len(data)}"
        body = (data[:-1] + bytes([data[-1] ^ 1]) if hub.corrupts else data)[start:end]
        if is_a_look:
            return self._reply(206 if ranged else 200, headers, body)
        sent = min(n for n in (len(body), hub.bytes_per_response, hub.bytes_left) if n is not None)
        if hub.bytes_left is not None:
            hub.bytes_left -= sent
        return self._reply(206 if ranged else 200, headers, body, sent)

    def _reply(self, status, headers=None, body=b"", sent_bytes=None):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:sent_bytes])
