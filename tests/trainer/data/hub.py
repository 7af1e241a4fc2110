"""A stand-in for the Hugging Face hub on loopback, with just what data sets need."""

import hashlib
import json
import re
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

from tests.standins import StandIn

TOKEN = "stand-in-token"
_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
_FILE = re.compile(r"/datasets/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")


class Hub(StandIn):
    def __init__(self):
        super().__init__()
        self.commits, self.revisions, self.gated = {}, {}, set()

    def push(self, repository, files, branch="main"):
        commit = hashlib.sha1(repr((repository, files)).encode()).hexdigest()
        self.commits[commit] = {name: text.encode() for name, text in files.items()}
        self.revisions.setdefault(repository, {}).update({branch: commit, commit: commit})
        return commit

    def environment(self, cache):
        """With it, the libraries talk to this hub and to nothing else."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(cache / "hub"),
            "HF_TOKEN": TOKEN,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "no_proxy": "127.0.0.1",
        }

    def answer(self, request):
        url, form = urlsplit(request.path), parse_qs(request.body.decode())
        match = _API.fullmatch(url.path) or _FILE.fullmatch(url.path)
        repository, action, revision, path = (
            (unquote(part) for part in match.groups("")) if match else [""] * 4
        )
        if repository not in self.revisions or request.headers["Authorization"] != f"Bearer {TOKEN}":
            return _reply(request, 404, error="RepoNotFound")
        if not (commit := self.revisions[repository].get(revision or "main")):
            return _reply(request, 404, error="RevisionNotFound")
        files = self.commits[commit]
        if action in ("", "revision"):
            siblings = [{"rfilename": name} for name in files]
            return _reply(request, 200, {"id": repository, "sha": commit, "siblings": siblings})
        if action == "resolve" and repository in self.gated:
            return _reply(request, 403, error="GatedRepo")
        if action == "resolve" and path in files:
            return _reply(request, 200, files[path], commit)
        entries = _entries(files)
        if action == "paths-info":
            return _reply(request, 200, [entries[name] for name in form["paths"] if name in entries])
        if action == "tree" and (not path or entries.get(path, {}).get("type") == "directory"):
            deep, folder = "recursive=true" in url.query.lower(), PurePosixPath(path)
            inside = (
                name for name in entries if folder in list(PurePosixPath(name).parents)[: None if deep else 1]
            )
            return _reply(request, 200, [entries[name] for name in inside])
        return _reply(request, 404, commit=commit, error="EntryNotFound")


def _reply(request, status, body=b"", commit=None, error=None):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": commit, "X-Error-Code": error}
    request.begin(len(body), status, {name: value for name, value in headers.items() if value})
    if request.command != "HEAD":
        request.wfile.write(body)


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
