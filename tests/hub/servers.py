"""Loopback stand-ins for Hugging Face and ModelScope, which record what they are asked."""

import hashlib
import json
import ssl
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import ClassVar, NamedTuple, Self
from urllib.parse import parse_qsl, unquote, urlsplit

Files = Mapping[str, bytes]


class Request(NamedTuple):
    method: str
    path: str
    query: dict[str, str]
    headers: Message


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    headers: Mapping[str, str] = {}


class Hub(ABC):
    """Serves inside a `with` block. After `stop()`, connections are refused, as with no network."""

    scheme: ClassVar[str]
    default_branch: ClassVar[str]

    def __init__(self) -> None:
        self.models: dict[str, dict[str, Files]] = {}  # by id, then by revision
        self.gated: set[str] = set()
        self.requests: list[Request] = []
        self.downloads: list[str] = []
        self.on_download: Callable[[], object] = lambda: None
        self.override: Callable[[], Reply] | None = None  # answers every request, when set
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _handler(self))
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def use_tls(self, certificate: Path) -> None:
        """`certificate` holds the key too."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate)
        accept = self._server.get_request

        def secured():
            connection, address = accept()
            return context.wrap_socket(connection, server_side=True), address

        self._server.get_request = secured
        self.url = self.url.replace("http:", "https:")

    def stop(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def publish(self, repo_id: str, files: Files, revision: str | None = None) -> str:
        """Add a model or move its branch, and return the name that opens it."""
        self.models.setdefault(repo_id, {}).update({revision or self.default_branch: files, commit_of(files): files})
        return f"{self.scheme}://{repo_id}"

    @abstractmethod
    def environment(self, home: Path) -> dict[str, str]:
        """The variables that point the hub's client here, with its cache under `home`."""

    @abstractmethod
    def answer(self, request: Request) -> Reply: ...

    def _send_file(self, request: Request, name: str, content: bytes, headers: Mapping[str, str]) -> Reply:
        if request.method == "GET":
            self.downloads.append(name)
            self.on_download()
        if resumed := request.headers["Range"]:
            start = int(resumed.removeprefix("bytes=").partition("-")[0])
            span = f"bytes {start}-{len(content) - 1}/{len(content)}"
            return Reply(206, content[start:], {**headers, "Content-Range": span})
        return Reply(200, content, headers)


class HuggingFaceHub(Hub):
    scheme = "hf"
    default_branch = "main"

    def environment(self, home: Path) -> dict[str, str]:
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_TOKEN": ""}

    def answer(self, request: Request) -> Reply:
        name = None
        if request.path.startswith("/api/models/"):
            route = request.path.removeprefix("/api/models/").replace("/tree/", "/revision/")
            repo_id, _, revision = route.partition("/revision/")
        else:
            repo_id, _, rest = request.path.removeprefix("/").partition("/resolve/")
            revision, _, name = rest.partition("/")
        if repo_id not in self.models:
            return Reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if (files := self.models[repo_id].get(revision)) is None:
            return Reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if name is None and "/tree/" in request.path:
            return _json(
                200, [{"type": "file", "path": f, "size": len(c), "oid": _sha256(c)} for f, c in files.items()]
            )
        if name is None:
            return _json(200, {"id": repo_id, "sha": commit_of(files), "siblings": [{"rfilename": f} for f in files]})
        if repo_id in self.gated:
            return Reply(401, headers={"X-Error-Code": "GatedRepo"})
        if name not in files:
            return Reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit_of(files)})
        headers = {"X-Repo-Commit": commit_of(files), "ETag": f'"{_sha256(files[name])}"'}
        return self._send_file(request, name, files[name], headers)


class ModelScopeHub(Hub):
    scheme = "modelscope"
    default_branch = "master"

    def environment(self, home: Path) -> dict[str, str]:
        return {
            "MODELSCOPE_ENDPOINT": self.url,
            "MODELSCOPE_HOME": str(home),
            "MODELSCOPE_CACHE": str(home / "hub"),
            "MODELSCOPE_API_TOKEN": "",
            "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",  # or the client asks which cloud region it is in
        }

    def answer(self, request: Request) -> Reply:
        repo_id, _, route = request.path.removeprefix("/api/v1/models/").partition("/repo")
        if repo_id in self.gated:
            return _json(403, {"Code": 403, "Message": "forbidden"})
        if (files := self.models.get(repo_id, {}).get(request.query.get("Revision", ""))) is None:
            return _json(404, {"Code": 404, "Message": "not found"})
        if route != "/files":
            name = request.query["FilePath"]
            return self._send_file(request, name, files[name], {})
        listed = [{"Path": f, "Type": "blob", "Size": len(data), "Sha256": _sha256(data)} for f, data in files.items()]
        listed += [{"Path": f.rpartition("/")[0], "Type": "tree"} for f in files if "/" in f]
        return _json(200, {"Code": 200, "Data": {"Files": listed}})


def commit_of(files: Files) -> str:
    return _sha256(repr({name: _sha256(content) for name, content in files.items()}).encode())[:40]


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _json(status: int, value: object) -> Reply:
    return Reply(status, json.dumps(value).encode(), {"Content-Type": "application/json"})


def _handler(hub: Hub) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            url = urlsplit(self.path)
            request = Request(self.command, unquote(url.path), dict(parse_qsl(url.query)), self.headers)
            hub.requests.append(request)
            reply = hub.override() if hub.override else hub.answer(request)
            self.send_response(reply.status)
            for name, value in {**reply.headers, "Content-Length": str(len(reply.body))}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(reply.body)

        do_HEAD = do_GET

        def log_message(self, format: str, *args: object) -> None:
            pass

    return Handler
