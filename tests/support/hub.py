"""A stand-in for the Hugging Face hub, on loopback, that can move its branch, fail and drop connections."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "1" * 40
_FILE = re.compile(r"/(?P<repository>org/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")
_TREE = re.compile(r"/api/models/(?P<repository>org/[^/]+)/tree/(?P<revision>[^/]+)")
_INFO = re.compile(r"/api/models/(?P<repository>org/[^/]+)(/revision/(?P<revision>[^/]+))?")


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.paths.append(path)
        if not (found := _FILE.fullmatch(path) or (hub.lists and (_TREE.fullmatch(path) or _INFO.fullmatch(path)))):
            return self.reply(404, {})
        hub.requests += 1
        if hub.requests == hub.drop:
            return None
        if hub.status:
            return self.reply(hub.status, {})
        repository, revision = found["repository"], found["revision"] or "main"
        if repository == "org/gated" and self.headers["Authorization"] != "Bearer hf_test":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if repository not in ("org/gated", "org/open", "org/on-main"):
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        commit = hub.head if revision == ("main" if repository == "org/on-main" else "v2") else revision
        if not (folder := hub.commits.get(commit)):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = {str(one.relative_to(folder)): one for one in folder.rglob("*") if one.is_file()}
        if found.re is _INFO:
            return self.reply(200, {}, json.dumps({"id": repository, "sha": commit}).encode())
        if found.re is _TREE:
            listing = [{"type": "file", "path": name, "size": 0, "oid": commit} for name in files]
            return self.reply(200, {}, json.dumps(listing).encode())
        if (name := found["name"]) not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit} if hub.lists else {})
        content = files[name].read_bytes()
        if start := re.fullmatch(r"bytes=(\d+)-", self.headers["Range"] or ""):
            with contextlib.suppress(ConnectionError):  # a reader of a header hangs up once it has it
                self.reply(206, {}, content[int(start[1]) :]) if hub.serves_ranges else self.reply(200, {}, content)
            return None
        if self.command == "GET":
            hub.downloads.append(name)
        self.reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}, content)

    do_GET = do_HEAD

    def reply(self, code, headers, content=b""):
        self.send_response(code)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    """`org/on-main` has the branch `main`, and `org/open` and `org/gated` have `v2`. All hold the same files."""

    def __init__(self, folder, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.commits, self.head = folder, {COMMIT: folder}, COMMIT
        self.paths, self.downloads, self.requests = [], [], 0
        # The number of the request to hang up on, and a status to answer all with.
        self.drop = self.status = None
        # If not, it is a plain mirror, with no listings and no error codes.
        self.lists = True
        # Requests for a part of a file do not count among the downloads.
        self.serves_ranges = True
        self.env = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(home), "HF_TOKEN": ""}
        self.env |= {"HF_HUB_CACHE": str(home / "cache"), "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def push(self, folder):
        self.head = str(len(self.commits) + 1) * 40
        self.commits[self.head] = folder

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
