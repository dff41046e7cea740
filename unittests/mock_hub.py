"""A Hugging Face hub on loopback, for the real `huggingface_hub` client. It serves local folders and logs downloads."""

import contextlib
import functools
import hashlib
import http.server
import json
import os
import re
import sys
import threading
import urllib.parse
from pathlib import Path

import pytest

_INFO = re.compile(
    r"/api/(?P<kind>model|dataset)s/(?P<repo>[^/]+/[^/]+)(?:/(?P<part>revision|tree)/(?P<revision>[^/]+)/?)?"
)
_FILE = re.compile(r"/(?:(?P<kind>dataset)s/)?(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")


class MockHub:
    def __init__(self):
        self.revisions = {}  # (kind, repo) -> {revision or commit: (commit, folder)}
        self.gated = set()
        self.busy = iter(())  # the statuses of the next answers. With None, there is no answer
        self.downloaded = []  # the files that were fetched whole

    def add(self, repo, folder, revision="main", kind="model"):
        commit = hashlib.sha1(f"{kind}{repo}{revision}".encode()).hexdigest()
        self.revisions.setdefault((kind, repo), {}).update(dict.fromkeys((revision, commit), (commit, Path(folder))))


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server.hub, urllib.parse.urlsplit(self.path).path
        if (status := next(hub.busy, 200)) != 200:
            return self.reply(status) if status else self.rfile.read()  # until the client hangs up
        asked = _INFO.fullmatch(path) or _FILE.fullmatch(path)
        revisions = asked and hub.revisions.get((asked["kind"] or "model", asked["repo"]))
        if not revisions:
            return self.reply(404, X_Error_Code="RepoNotFound")
        revision = urllib.parse.unquote(asked["revision"] or "main")
        if revision not in revisions:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        commit, folder = revisions[revision]
        if asked.re is _INFO:
            files = [file for file in folder.rglob("*") if file.is_file()]
            if asked["part"] == "tree":
                entries = [
                    {
                        "type": "file",
                        "path": str(file.relative_to(folder)),
                        "size": file.stat().st_size,
                        "oid": hashlib.sha1(file.read_bytes()).hexdigest(),
                    }
                    for file in files
                ]
                return self.reply(200, json.dumps(entries).encode())
            siblings = [{"rfilename": str(file.relative_to(folder)), "size": file.stat().st_size} for file in files]
            return self.reply(200, json.dumps({"id": asked["repo"], "sha": commit, "siblings": siblings}).encode())
        if asked["repo"] in hub.gated:
            return self.reply(403, X_Error_Code="GatedRepo")
        return self.send_file(folder, urllib.parse.unquote(asked["file"]), commit)

    do_HEAD = do_GET

    def send_file(self, folder, name, commit):
        if not (folder / name).is_file():
            return self.reply(404, X_Error_Code="EntryNotFound")
        body = (folder / name).read_bytes()
        headers = {"ETag": f'"{hashlib.sha1(body).hexdigest()}"', "X_Repo_Commit": commit}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(206, body[int(part[1]) : int(part[2]) + 1], **headers)
        if self.command == "GET":
            self.server.hub.downloaded.append(name)
        return self.reply(200, body, **headers)


@functools.cache
def stand_in_for_the_hub():
    """Call it before the hub's library is imported. Some of its releases read the address only once."""
    assert "huggingface_hub.constants" not in sys.modules
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.hub = MockHub()
    os.environ |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1,localhost"}
    os.environ.pop("HF_HUB_OFFLINE", None)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


@contextlib.contextmanager
def serving_hub(cache):
    """A hub with no repositories yet, and an empty download cache for this process and its children."""
    from huggingface_hub import constants

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stand_in_for_the_hub(), "hub", MockHub())
        patch.setenv("HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        yield stand_in_for_the_hub().hub
