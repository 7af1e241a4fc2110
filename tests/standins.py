"""Servers on loopback that stand in for the Hugging Face hub and for Weights & Biases."""

import gzip
import hashlib
import json
import re
import threading
import time
from contextlib import suppress
from fnmatch import fnmatchcase
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


def status(code, **headers):
    """An answer for `StandIn.fail`."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return lambda request: request.reply({}, code, headers)


class StandIn:
    def __init__(self):
        self.requests, self.times, self.down = [], [], False
        self._faults, self._closing = {}, threading.Event()
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def handle_any(self):
                self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                self.route = urlsplit(self.path).path
                outer.requests.append((self.command, self.route))
                outer.times.append(time.time())
                with suppress(ConnectionError):
                    (outer._next_fault(f"{self.command} {self.route}") or outer.answer)(self)

            do_GET = do_HEAD = do_POST = do_PUT = handle_any

            def begin(self, size, status=200, headers=None):
                self.send_response(status)
                for name, value in {"Content-Length": size, **(headers or {})}.items():
                    self.send_header(name, str(value))
                self.end_headers()

            def reply(self, value, status=200, headers=None):
                content = json.dumps(value).encode()
                self.begin(len(content), status, {"Content-Type": "application/json", **(headers or {})})
                if self.command != "HEAD":
                    self.wfile.write(content)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def fail(self, pattern, faults):
        """The next requests whose "METHOD route" matches get these answers, one each."""
        self._faults[pattern] = iter(faults)

    def _next_fault(self, line):
        due = (next(faults, None) for pattern, faults in self._faults.items() if fnmatchcase(line, pattern))
        return status(503) if self.down else next(filter(None, due), None)

    def stall(self, _request):
        self._closing.wait()

    def drop(self, _request):
        """Closes the connection without an answer."""

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()


class Hub(StandIn):
    """Has one model. Like some mirrors, it serves only files and the model's info, unless `routes` has more.

    While `flowing` is clear, the weights stop just short of their end.
    """

    NAME, COMMIT, TOKEN = "team/model", "c0ffee" * 6 + "c0ff", "hf_right"
    _ROUTE = re.compile(r"/(?:api/models/)?([^/]+/[^/]+)(?:/(resolve|revision|tree)/([^/]+)/?(.*))?")

    def __init__(self, files):
        super().__init__()
        self.files, self.access, self.flowing = dict(files), "public", threading.Event()
        self.routes, self.revisions = {"resolve", "info"}, {"main", self.COMMIT}
        self.withheld = set()  # Listed, but not served.
        self.flowing.set()

    def downloads(self):
        gets = [route for method, route in self.requests if method == "GET" and "/resolve/" in route]
        return sorted(self._ROUTE.fullmatch(route)[4] for route in gets)

    def answer(self, request):
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        allowed, match = token == self.TOKEN, self._ROUTE.fullmatch(request.route)
        name, kind, revision, file = match.groups() if match else ("", "other", "", "")
        kind = "info" if kind in (None, "revision") else kind
        if kind not in self.routes:
            request.reply({}, 404)
        elif token == "hf_revoked":
            request.reply({}, 401, {"X-Error-Message": "Invalid credentials in Authorization header"})
        elif name != self.NAME or (self.access == "private" and not allowed):
            request.reply({}, 404 if token else 401, {"X-Error-Code": "RepoNotFound"})
        elif (revision or "main") not in self.revisions:
            request.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        elif kind == "info":
            siblings = [{"rfilename": each} for each in self.files]
            request.reply({"id": self.NAME, "sha": self.COMMIT, "siblings": siblings})
        elif kind == "tree":
            listing = self.files.items()
            request.reply([{"type": "file", "path": n, "size": len(c), "oid": _oid(c)} for n, c in listing])
        elif self.access == "gated" and not allowed:
            request.reply({}, 403 if token else 401, {"X-Error-Code": "GatedRepo"})
        elif file not in self.files.keys() - self.withheld:
            request.reply({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.COMMIT})
        else:
            self.send_file(request)

    def send_file(self, request, at_most=None, ranges=True):
        """With `at_most`, the connection breaks after so many bytes."""
        name = self._ROUTE.fullmatch(request.route)[4]
        whole = self.files[name]
        start = int(request.headers.get("Range", "bytes=0-")[6:-1]) if ranges else 0
        headers = {"X-Repo-Commit": self.COMMIT, "ETag": f'"{_oid(whole)}"'}
        request.begin(len(whole) - start, 206 if start else 200, headers)
        if request.command == "GET":
            content = whole[start:][:at_most]
            request.wfile.write(content[:-1])
            if name.endswith(".safetensors"):
                self.flowing.wait()
            request.wfile.write(content[-1:])


def _oid(content):
    return hashlib.sha1(content).hexdigest()


class Wandb(StandIn):
    """Keeps every row that it is sent, so that a doubled step would show."""

    def __init__(self):
        super().__init__()
        self.runs, self.refuses_rows = {}, False

    def answer(self, request):
        packed = request.headers.get("Content-Encoding") == "gzip"
        body = gzip.decompress(request.body) if packed else request.body
        if request.route == "/graphql":
            request.reply({"data": self._query(**json.loads(body))})
        elif request.route.endswith("/file_stream"):
            if self.refuses_rows:
                return request.reply({}, 400)
            run, news = self.runs[request.route.split("/")[-2]], json.loads(body)
            run["rows"] += news.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            run["exit"] = news.get("exitcode", 0) if news.get("complete") else run["exit"]
            request.reply({})
        else:
            request.reply({}, 404)
        return None

    def _query(self, query, variables=None, **_):
        team = {"id": "1", "name": "team"}
        if "upsertBucket(" in query:
            name = variables.get("name") or variables["id"]
            run = self.runs.setdefault(name, {"rows": [], "exit": None})
            run |= {key: variables[key] for key in ("displayName", "config", "project") if variables.get(key)}
            project = {"id": "1", "name": run["project"], "entity": team}
            return {"upsertBucket": {"bucket": run | {"id": name, "name": name, "project": project}}}
        if "RunResumeStatus" in query:
            run = self.runs.get(variables["name"])
            bucket = run and {
                **dict.fromkeys(("id", "name"), variables["name"]),
                "historyLineCount": len(run["rows"]),
                "historyTail": json.dumps(run["rows"][-1:]),
                "logLineCount": 0,
                "eventsLineCount": 0,
                "eventsTail": "[]",
                "summaryMetrics": "{}",
                "config": run["config"],
                "wandbConfig": '{"t": {}}',
            }
            return {"model": {"id": "1", "name": variables["project"], "entity": team, "bucket": bucket}}
        if "run(name:" in query:
            rows = self.runs[name := variables["name"]]["rows"]
            keys = {"lastStep": json.loads(rows[-1])["_step"]} if rows else None
            return {"project": {"run": {"id": "1", "name": name, "state": "finished", "historyKeys": keys}}}
        if "createRunFiles(" in query:
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        return {"viewer": {"id": "1", "entity": "team"}} if "viewer" in query else {}
