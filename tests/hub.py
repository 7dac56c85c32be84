"""Just enough of the Hub's HTTP API, on loopback, for one repository and its pull requests."""

import base64
import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import constants
from transformers.utils.hub import hf_api

REPOSITORY = "test/model"


def commit_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.main, self.pull_requests, self.posts = files, [], []
        self.read_only = self.hangs_up = False

    def files_at(self, revision):
        trees = {f"refs/pr/{number}": request["files"] for number, request in enumerate(self.pull_requests, 1)}
        trees["main"] = self.main
        return (trees | {commit_of(files): files for files in trees.values()})[revision]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if hub.hangs_up and path.startswith("/api/"):
            self.close_connection = True
        elif path == f"/api/models/{REPOSITORY}":
            siblings = [{"rfilename": name} for name in hub.main]
            self.reply({"id": REPOSITORY, "sha": commit_of(hub.main), "siblings": siblings})
        elif path == f"/api/models/{REPOSITORY}/discussions":
            common = {"status": "open", "isPullRequest": True, "createdAt": "2027-01-01T00:00:00.000Z"}
            common["repo"] = {"name": REPOSITORY, "type": "model"}
            listed = [common | {"num": n, "title": r["summary"]} for n, r in enumerate(hub.pull_requests, 1)]
            self.reply({"discussions": listed, "count": len(listed), "start": 0})
        elif path.startswith(f"/{REPOSITORY}/resolve/"):
            revision, name = map(unquote, path.split("/")[4:])
            files = hub.files_at(revision)
            headers = {"X-Repo-Commit": commit_of(files)}
            if name in files:
                self.reply(files[name], headers=headers | {"ETag": hashlib.sha1(files[name]).hexdigest()})
            else:
                self.reply({}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        else:
            self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def do_POST(self):
        hub, address = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers["Content-Length"]))
        hub.posts.append(address.path)
        if address.path == "/api/validate-yaml":
            self.reply({})
        elif hub.read_only:
            self.reply({"error": "Your token may only read."}, 403)
        elif address.path == "/api/repos/create":
            self.reply({"url": f"{hub.url}/{REPOSITORY}"})
        elif "/preupload/" in address.path:
            answer = {"uploadMode": "regular", "shouldIgnore": False}
            self.reply({"files": [answer | {"path": file["path"]} for file in json.loads(body)["files"]]})
        else:
            header, *files = (json.loads(line)["value"] for line in body.splitlines())
            files = hub.main | {file["path"]: base64.b64decode(file["content"]) for file in files}
            if parse_qs(address.query).get("create_pr"):
                hub.pull_requests.append(header | {"files": files})
            else:
                hub.main = files
            page = f"{hub.url}/{REPOSITORY}"
            urls = {"commitUrl": f"{page}/commit/0", "pullRequestUrl": f"{page}/discussions/{len(hub.pull_requests)}"}
            self.reply(urls | {"commitOid": commit_of(files)})

    def reply(self, body, status=200, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def local_hub(files, cache):
    """Points huggingface_hub, in this process, at the server and at an empty cache, and keeps any login from it."""
    with Hub(files) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        addresses = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        with (
            # First: Transformers makes its client once, and would keep the address of a server that is gone.
            patch.object(hf_api(), "endpoint", hub.url),
            patch.multiple(constants, **addresses, HF_HUB_CACHE=str(cache), HF_HUB_DISABLE_IMPLICIT_TOKEN=True),
            patch("huggingface_hub.hf_api.api.endpoint", hub.url),
        ):
            yield hub
        hub.shutdown()
