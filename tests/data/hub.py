"""A stand-in for the Hugging Face hub on loopback, with just what data sets need."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "stand-in-token"
_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
_FILE = re.compile(r"/datasets/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.revisions, self.gated, self.requests = {}, {}, set(), []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)

    def push(self, repository, files, branch="main"):
        commit = hashlib.sha1(repr((repository, files)).encode()).hexdigest()
        self.commits[commit] = {name: text.encode() for name, text in files.items()}
        self.revisions.setdefault(repository, {}).update({branch: commit, commit: commit})
        return commit

    def environment(self, cache):
        """With it, the libraries talk to this hub and to nothing else."""
        return {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(cache / "hub"),
            "HF_TOKEN": TOKEN,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "no_proxy": "127.0.0.1",
        }


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.requests.append(self.path)
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        match = _API.fullmatch(url.path) or _FILE.fullmatch(url.path)
        repository, action, revision, path = (
            (unquote(part) for part in match.groups("")) if match else [""] * 4
        )
        if repository not in hub.revisions or self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._reply(404, error="RepoNotFound")
        if not (commit := hub.revisions[repository].get(revision or "main")):
            return self._reply(404, error="RevisionNotFound")
        files = hub.commits[commit]
        if action in ("", "revision"):
            siblings = [{"rfilename": name} for name in files]
            return self._reply(200, {"id": repository, "sha": commit, "siblings": siblings})
        if action == "resolve" and repository in hub.gated:
            return self._reply(403, error="GatedRepo")
        if action == "resolve" and path in files:
            return self._reply(200, files[path], commit)
        entries = _entries(files)
        if action == "paths-info":
            return self._reply(200, [entries[name] for name in form["paths"] if name in entries])
        if action == "tree" and (not path or entries.get(path, {}).get("type") == "directory"):
            deep, folder = "recursive=true" in url.query.lower(), PurePosixPath(path)
            inside = (
                name for name in entries if folder in list(PurePosixPath(name).parents)[: None if deep else 1]
            )
            return self._reply(200, [entries[name] for name in inside])
        return self._reply(404, commit=commit, error="EntryNotFound")

    do_HEAD = do_POST = do_GET

    def _reply(self, status, body=b"", commit=None, error=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        headers = {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": commit, "X-Error-Code": error}
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _entries(files):
    folders = {str(parent) for name in files for parent in PurePosixPath(name).parents[:-1]}
    return {
        name: {
            "path": name,
            "type": "file" if name in files else "directory",
            "size": len(files.get(name, b"")),
            "oid": hashlib.sha1(files.get(name, b"")).hexdigest(),
        }
        for name in sorted(folders | files.keys())
    }
