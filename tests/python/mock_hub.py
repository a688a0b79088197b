"""A Hub on loopback that serves a dict of files, and fails in the ways that a test asks for."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

PAGE = 3  # entries in a page of the listing


def is_large(name):
    return name.endswith((".safetensors", ".gguf"))


def blob_id(name, data):
    if is_large(name):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.send_header("Content-Length", len(body) if length is None else length)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub = self.server
        hub.tokens.append(self.headers["Authorization"])
        hub.answering.wait()
        if failure := next((it for it in hub.failures if it[0] in self.path), None):
            hub.failures.remove(failure)
            self.reply(failure[1], **failure[2])
        elif hub.status != 200 or f"/{hub.id}/" not in self.path:
            self.reply(hub.status if hub.status != 200 else 401, Retry_After=0)
        elif "/revision/" in self.path:
            siblings = [{"rfilename": name} for name in hub.files]
            self.reply(200, json.dumps({"id": hub.id, "sha": hub.commit, "siblings": siblings}).encode())
        elif "/tree/" in self.path and "/additional_chat_templates" in self.path:
            self.reply(404, X_Error_Code="EntryNotFound")
        elif "/tree/" in self.path:
            self.list_page(hub, int(self.path.partition("cursor=")[2] or 0))
        else:
            self.send_file(hub, unquote(self.path.split("/", 5)[5]))

    do_HEAD = do_GET

    def list_page(self, hub, start):
        entries = []
        for name, data in list(hub.files.items())[start : start + PAGE]:
            blob = {"oid": hub.listed_ids.get(name, blob_id(name, data)), "size": len(data)}
            entries.append({"type": "file", "path": name} | blob | ({"lfs": blob} if is_large(name) else {}))
        more = f'<{hub.url}{self.path.partition("?")[0]}?cursor={start + PAGE}>; rel="next"'
        self.reply(
            200, json.dumps(entries).encode(), **({"Link": more} if start + PAGE < len(hub.files) else {})
        )

    def send_file(self, hub, name):
        if name not in hub.files:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=hub.commit)
        if hub.storage and is_large(name):
            return self.reply(302, Location=hub.storage.url + self.path)
        data = hub.files[name]
        headers = {"ETag": f'"{blob_id(name, data)}"', "X_Repo_Commit": hub.commit}
        partial = hub.ranges and "Range" in self.headers
        first, last = self.headers["Range"][6:].split("-") if partial else (0, "")
        start, end = int(first), int(last) + 1 if last else len(data)
        if partial:
            headers["Content_Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        if self.command == "GET":
            hub.downloads.append((name, start))
        body = hub.spoil(data[start:end], start) if is_large(name) else data[start:end]
        return self.reply(206 if partial else 200, body, end - start, **headers)


class MockHub(ThreadingHTTPServer):
    def __init__(self, files, id="owner/model"):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.id, self.commit = files, id, "1" * 40
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.status, self.ranges, self.listed_ids = 200, True, {}
        self.failures = []  # (part of a path, status, headers), each used once
        self.storage = None  # another MockHub, to which large files are redirected
        self.spoil = lambda body, start: body  # what is sent of a large file
        self.answering = threading.Event()
        self.answering.set()
        self.downloads, self.tokens = [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        """Clients hang up on purpose."""

    def __exit__(self, *_):
        self.answering.set()
        self.shutdown()
        self.server_close()


def cache_model(cache, id, folder, commit="1" * 40, revision="main"):
    """Puts a folder's files in a cache as a download of all of them would, and returns the snapshot."""
    root = cache / f"models--{id.replace('/', '--')}"
    snapshot = root / "snapshots" / commit
    for made in snapshot, root / "blobs", root / "refs":
        made.mkdir(parents=True, exist_ok=True)
    files = {file.name: file.read_bytes() for file in folder.glob("*.*")}
    for name, data in (files | {".gitattributes": b""}).items():
        (root / "blobs" / blob_id(name, data)).write_bytes(data)
        (snapshot / name).symlink_to(f"../../blobs/{blob_id(name, data)}")
    (root / "refs" / revision).write_text(commit)
    return snapshot
