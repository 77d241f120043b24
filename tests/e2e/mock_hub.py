"""A model hub on loopback that can be told to misbehave. huggingface_hub can download from it too."""

import collections
import contextlib
import hashlib
import http.server
import json
import re
import socket
import sys
import threading
import urllib.parse

Request = collections.namedtuple("Request", "method path headers")
LARGE = (".safetensors", ".gguf")


def blob_hash(name, data):
    if name.endswith(LARGE):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def tree_item(name, data):
    item = {"type": "file", "path": name, "size": len(data), "oid": blob_hash("", data)}
    if name.endswith(LARGE):
        item["lfs"] = {"oid": blob_hash(name, data), "size": len(data), "pointerSize": 130}
    return item


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=None, cut=None, pause=None):
        """After `cut` bytes, hangs up, or calls `pause` and goes on. A header of None is left out."""
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            if value is None:
                self.close_connection = True
            else:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])
        if pause:
            pause()
            self.wfile.write(body[cut:])
        elif cut is not None:
            self.close_connection = True

    def reply_file(self, data, headers=None, **options):
        if wanted := re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", "")):
            start = int(wanted[1])
            span = {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"}
            self.reply(206, data[start:], span | (headers or {}), **options)
        else:
            self.reply(200, data, headers, **options)

    def reply_tree(self, files, url):
        hub = self.server
        folders = sorted({name.rpartition("/")[0] for name in files} - {""})
        items = [{"type": "directory", "path": name, "size": 0, "oid": "0" * 40} for name in folders]
        items += [tree_item(*file) | hub.listed_as.get(file[0], {}) for file in files.items()]
        start = int(urllib.parse.parse_qs(url.query).get("cursor", [0])[0])
        end = start + hub.page_size
        link = f'<{hub.link_base or hub.url}{url.path}?recursive=true&cursor={end}>; rel="next"'
        self.reply(200, json.dumps(items[start:end]).encode(), {"Link": link} if end < len(items) else {})

    def do_GET(self):
        hub = self.server
        hub.requests.append(Request(self.command, self.path, self.headers))
        for part, faults in hub.faults.items():
            if part in self.path and faults:
                return faults.pop(0)(self)

        url = urllib.parse.urlsplit(self.path)
        route = re.fullmatch(r"(?:/api/models)?/(.+?)/(revision|tree|resolve)/([^/]+)/?(.*)", url.path)
        model, action, revision, name = map(urllib.parse.unquote, route.groups())
        if model != hub.model:
            return self.reply(401, b"{}", {"X-Error-Message": "Invalid username or password."})
        commit = hub.refs.get(revision, revision)
        if (files := hub.commits.get(commit)) is None:
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if action == "revision":
            return self.reply(200, json.dumps({"id": model, "sha": commit}).encode())
        if action == "tree":
            return self.reply_tree(files, url)
        if name not in files:
            return self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        self.reply_file(files[name], {"X-Repo-Commit": commit, "ETag": f'"{blob_hash(name, files[name])}"'})

    do_HEAD = do_GET


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self, model, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.model, self.commits, self.refs = model, {}, {}
        self.requests = []
        self.faults = {}  # part of a path: functions of the handler, each of which answers one request
        self.listed_as = {}  # file name: fields that replace the true ones in the tree
        self.page_size, self.link_base = 1000, None

    def handle_error(self, *arguments):
        if not isinstance(sys.exception(), OSError):  # clients hang up on purpose
            super().handle_error(*arguments)

    def publish(self, files, revision="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit], self.refs[revision] = files, commit
        return commit

    def downloads(self):
        """The names of the files that were asked for, in order."""
        paths = [request.path for request in self.requests if request.method == "GET"]
        return [
            urllib.parse.unquote(found[1])
            for path in paths
            if (found := re.search("/resolve/.+?/(.*)", path))
        ]

    def ranges(self, name):
        return [request.headers["Range"] for request in self.requests if request.path.endswith(name)]


@contextlib.contextmanager
def running(hub):
    thread = threading.Thread(target=hub.serve_forever, args=(0.005,))
    thread.start()
    try:
        yield hub
    finally:
        hub.shutdown()
        thread.join()
        hub.server_close()


@contextlib.contextmanager
def dead_endpoint(silent=False):
    """An address that refuses connections, or takes them and never answers."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        if silent:
            holder.listen()
        yield f"http://127.0.0.1:{holder.getsockname()[1]}"
