"""As much of the Hugging Face Hub as publishing and `get_kernel` use, on the loopback address."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


def commit_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


def blob_of(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(f"{self.command} {path}")
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        repo = re.escape(self.server.repo)
        if self.command == "POST" and self.headers.get("Authorization") != "Bearer test":
            return self.reply({"error": "no token"}, 401)
        if path == "/api/repos/create":
            assert json.loads(self.body)["type"] == "kernel"
            self.server.branches.setdefault("main", {})
            return self.reply({"url": f"{self.server.url}/kernels/{self.server.repo}"})
        if path == "/api/validate-yaml":
            return self.reply({})
        if match := re.fullmatch(
            f"(?:/api)?/kernels/{repo}(?:/([\\w-]+)(?:/([^/]+)(?:/(.*))?)?)?", path
        ):
            verb, revision, name = match.groups()
            with contextlib.suppress(KeyError):
                return getattr(self, f"on_{(verb or 'revision').replace('-', '_')}")(
                    revision or "main", name
                )
        return self.reply({"error": "not found"}, 404, {"X-Error-Code": "EntryNotFound"})

    do_GET = do_HEAD = do_POST = respond

    def files(self, revision):
        branches = self.server.branches
        return {**branches, **{commit_of(files): files for files in branches.values()}}[revision]

    def on_branch(self, revision, _):
        exists = revision in self.server.branches
        self.server.branches.setdefault(revision, dict(self.server.branches["main"]))
        self.reply({}, 409 if exists else 200)

    def on_refs(self, *_):
        branches = [
            {"name": name, "ref": f"refs/heads/{name}", "targetCommit": commit_of(files)}
            for name, files in self.server.branches.items()
        ]
        self.reply({"branches": branches, "tags": [], "converts": []})

    def on_revision(self, revision, _):
        files = self.files(revision)
        siblings = [{"rfilename": name} for name in files]
        self.reply({"id": self.server.repo, "sha": commit_of(files), "siblings": siblings})

    def on_tree(self, revision, folder):
        prefix, entries = f"{folder}/" if folder else "", {}
        for name, content in self.files(revision).items():
            child, _, deeper = name.removeprefix(prefix).partition("/")
            if not name.startswith(prefix):
                continue
            if deeper and "recursive=true" not in self.path.lower():
                entries[child] = {"type": "directory", "path": prefix + child, "oid": "0" * 40}
            else:
                entries[name] = {
                    "type": "file",
                    "path": name,
                    "oid": blob_of(content),
                    "size": len(content),
                }
        self.reply(list(entries.values()))

    def on_preupload(self, *_):
        files = json.loads(self.body)["files"]
        self.reply(
            {"files": [{**f, "uploadMode": "regular", "shouldIgnore": False} for f in files]}
        )

    def on_commit(self, revision, _):
        files = self.server.branches[revision]
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        url = f"{self.server.url}/kernels/{self.server.repo}/commit/{commit_of(files)}"
        self.reply({"commitUrl": url, "commitOid": commit_of(files)})

    def on_resolve(self, revision, name):
        files = self.files(revision)
        self.reply(
            files[name],
            200,
            {"ETag": f'"{blob_of(files[name])}"', "X-Repo-Commit": commit_of(files)},
        )

    def reply(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_hub(repo):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repo, server.branches, server.requests = repo, {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
