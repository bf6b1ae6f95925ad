"""A Hub on the loopback interface, for the real client. It stores repositories, commits and LFS objects in memory."""

import base64
import hashlib
import json
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
import yaml

WRITE_TOKEN, READ_TOKEN = "hf_loopback_write", "hf_loopback_read"
DATE = "2026-01-01T00:00:00.000Z"


class HubResponse(Exception):
    def __init__(self, status: int, body: object = None, **headers: str) -> None:
        self.status = status
        self.body = body if isinstance(body, bytes) else json.dumps({} if body is None else body).encode()
        self.headers = {name.replace("_", "-"): value for name, value in headers.items()}


@dataclass
class Commit:
    id: str
    parent: str | None
    title: str
    files: dict[str, bytes]


@dataclass
class Repo:
    private: bool
    commits: dict[str, Commit] = field(default_factory=dict)
    refs: dict[str, str] = field(default_factory=dict)

    def add_commit(
        self, parent: str | None, title: str, files: Mapping[str, bytes], ref: str = "refs/heads/main"
    ) -> str:
        contents = [(name, compute_sha256(data)) for name, data in files.items()]
        commit_id = hashlib.sha1(repr((len(self.commits), title, contents)).encode()).hexdigest()
        self.commits[commit_id] = Commit(commit_id, parent, title, dict(files))
        self.refs[ref] = commit_id
        return commit_id

    def get_commit(self, revision: str = "main") -> Commit:
        for name in (revision, f"refs/heads/{revision}", f"refs/tags/{revision}"):
            if commit := self.commits.get(self.refs.get(name, name)):
                return commit
        raise HubResponse(404, X_Error_Code="RevisionNotFound")

    def list_history(self, revision: str = "main") -> list[Commit]:
        commit = self.get_commit(revision)
        return [commit, *(self.list_history(commit.parent) if commit.parent else ())]


@dataclass
class Fault:
    """A fault that is injected into the next request whose "METHOD path" matches."""

    pattern: str
    status: int | None = None  # Respond with this status, and do not handle the request.
    drop_response: bool = False  # Handle the request, then close the connection.
    before: Callable[[], object] | None = None


def compute_sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def compute_blob_id(data: bytes) -> str:
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


def is_lfs_file(name: str) -> bool:
    return name.endswith((".safetensors", ".bin", ".tar"))


def compute_content_id(name: str, data: bytes) -> str:
    return compute_sha256(data) if is_lfs_file(name) else compute_blob_id(data)


class Hub:
    def __init__(self) -> None:
        self.url = ""
        self.repos: dict[str, Repo] = {}
        self.objects: dict[str, bytes] = {}
        self.faults: list[Fault] = []
        self.xet_storage_status = 503  # Xet storage stores nothing, and responds to every upload with this status.
        self.requests: list[tuple[str, bytes]] = []

    def create(self, name: str, *, private: bool = False) -> Repo:
        repo = self.repos[name] = Repo(private)
        repo.add_commit(
            None, "initial commit", {".gitattributes": b"*.safetensors filter=lfs diff=lfs merge=lfs -text\n"}
        )
        return repo

    def push(self, name: str, changes: Path | Mapping[str, bytes | None]) -> str:
        """Commit a directory or some files as another client would, and return the commit. None deletes a file."""
        if isinstance(changes, Path):
            changes = {path.name: path.read_bytes() for path in changes.iterdir()}
        repo = self.repos.get(name) or self.create(name)
        files = {file: data for file, data in (repo.get_commit().files | dict(changes)).items() if data is not None}
        return repo.add_commit(repo.get_commit().id, "another change", files)

    def get_files(self, name: str, revision: str = "main") -> dict[str, bytes]:
        return {
            file: data for file, data in self.repos[name].get_commit(revision).files.items() if file != ".gitattributes"
        }

    def handle_request(self, method: str, target: str, token: str, body: bytes) -> HubResponse | None:
        url = urlsplit(target)
        request = f"{method} {url.path}"
        self.requests.append((request, body))
        fault = next((fault for fault in self.faults if re.search(fault.pattern, request)), None)
        if fault:
            self.faults.remove(fault)
            if fault.before:
                fault.before()
            if fault.status:
                return HubResponse(fault.status, b"injected fault")
        try:
            reply = HubResponse(200, self._route_request(request, parse_qs(url.query), token, body))
        except HubResponse as exception:
            reply = exception
        return None if fault and fault.drop_response else reply

    def _route_request(self, request: str, query: dict, token: str, body: bytes) -> object:
        if match := re.fullmatch(r"PUT /lfs/(\w+)", request):
            if compute_sha256(body) != match[1]:
                raise HubResponse(400)
            self.objects[match[1]] = body
            return None
        if re.match(r"\w+ /cas/", request):
            raise HubResponse(404 if request.startswith("GET") else self.xet_storage_status)
        if token and token not in (READ_TOKEN, WRITE_TOKEN):
            raise HubResponse(401, {"error": "Invalid credentials in Authorization header"})
        if request == "POST /api/validate-yaml":
            return self._validate_card(json.loads(body)["content"])
        if request.startswith("POST") and "/paths-info/" not in request and token != WRITE_TOKEN:
            raise HubResponse(403 if token else 401, {"error": "You don't have the rights to write here"})
        if request == "POST /api/repos/create":
            return self._create_repo(json.loads(body))

        if match := re.fullmatch(r"(?:GET|HEAD) /((?:datasets/)?[^/]+/[^/]+)/resolve/([^/]+)/(.+)", request):
            commit = self._get_repo(match[1], token).get_commit(unquote(match[2]))
            name = unquote(match[3])
            if name not in commit.files:
                raise HubResponse(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit.id)
            raise HubResponse(
                200, commit.files[name], ETag=compute_content_id(name, commit.files[name]), X_Repo_Commit=commit.id
            )
        if re.fullmatch(r"POST /.+\.git/info/lfs/objects/batch", request):
            return {"objects": [self._build_lfs_response(lfs_object) for lfs_object in json.loads(body)["objects"]]}
        if match := re.fullmatch(r"\w+ /api/models/([^/]+/[^/]+)(?:/([\w-]+)(?:/([^/]+))?)?/?", request):
            name = match[1]
            action = match[2] or "revision"
            revision = unquote(match[3] or "main")
            if handler := getattr(self, f"_on_{action.replace('-', '_')}", None):
                return handler(name, self._get_repo(name, token), revision, query, body)
        raise HubResponse(404)

    def _get_repo(self, name: str, token: str) -> Repo:
        if name not in self.repos or (self.repos[name].private and not token):
            raise HubResponse(404 if token else 401, X_Error_Code="RepoNotFound")
        return self.repos[name]

    def _validate_card(self, card: str) -> object:
        metadata = yaml.safe_load(card.split("\n---\n")[0].removeprefix("---\n"))
        if not re.fullmatch(r"[a-z0-9.-]+", metadata.get("license", "other")):
            raise HubResponse(400, {"errors": [{"message": '"license" must be one of the known identifiers'}]})
        return {"errors": [], "warnings": []}

    def _create_repo(self, payload: dict) -> object:
        name = f"{payload['organization']}/{payload['name']}"
        if name in self.repos:
            raise HubResponse(409, {"url": f"{self.url}/{name}"})
        self.create(name, private=payload.get("private") or payload.get("visibility") == "private")
        return {"url": f"{self.url}/{name}"}

    def _build_lfs_response(self, payload: dict) -> object:
        upload = {"actions": {"upload": {"href": f"{self.url}/lfs/{payload['oid']}"}}}
        return payload | ({} if payload["oid"] in self.objects else upload)

    def _on_revision(self, name, repo, revision, query, body):
        commit = repo.get_commit(revision)
        siblings = [{"rfilename": file} for file in commit.files]
        return {"id": name, "sha": commit.id, "private": repo.private, "siblings": siblings}

    def _on_tree(self, name, repo, revision, query, body):
        return [
            {"type": "file", "path": file, "size": len(data), "oid": compute_blob_id(data)}
            | (
                {"lfs": {"oid": compute_sha256(data), "size": len(data), "pointerSize": 130}}
                if is_lfs_file(file)
                else {}
            )
            for file, data in repo.get_commit(revision).files.items()
        ]

    def _on_preupload(self, name, repo, revision, query, body):
        stored = repo.get_commit(revision).files
        return {
            "files": [
                {"path": file, "uploadMode": "lfs" if is_lfs_file(file) else "regular", "shouldIgnore": False}
                | ({"oid": compute_content_id(file, stored[file])} if file in stored else {})
                for file in (entry["path"] for entry in json.loads(body)["files"])
            ]
        }

    def _on_commit(self, name, repo, revision, query, body):
        header, *operations = (json.loads(line) for line in body.splitlines() if line)
        head = repo.get_commit(revision)
        is_pull_request = "create_pr" in query
        parent = repo.get_commit(header["value"].get("parentCommit", head.id))
        if parent is not head and not is_pull_request:
            raise HubResponse(412, {"error": "A commit has happened since. Please refresh and try again."})
        files = dict(parent.files)
        for operation in operations:
            value = operation["value"]
            if operation["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif operation["key"] == "lfsFile":
                files[value["path"]] = self.objects[value["oid"]]
            elif files.pop(value["path"], None) is None:
                raise HubResponse(404, X_Error_Code="EntryNotFound")
        number = 1 + sum(ref.startswith("refs/pr/") for ref in repo.refs)
        commit_id = repo.add_commit(
            parent.id, header["value"]["summary"], files, f"refs/pr/{number}" if is_pull_request else "refs/heads/main"
        )
        pull_request = {"pullRequestUrl": f"{self.url}/{name}/discussions/{number}"} if is_pull_request else {}
        return {"commitOid": commit_id, "commitUrl": f"{self.url}/{name}/commit/{commit_id}"} | pull_request

    def _on_commits(self, name, repo, revision, query, body):
        return [
            {"id": commit.id, "title": commit.title, "message": "", "authors": [], "date": DATE}
            for commit in repo.list_history(revision)
        ]

    def _on_tag(self, name, repo, revision, query, body):
        ref = f"refs/tags/{json.loads(body)['tag']}"
        if ref in repo.refs:
            raise HubResponse(409)
        repo.refs[ref] = repo.get_commit(revision).id

    def _on_refs(self, name, repo, revision, query, body):
        kinds = {"branches": "heads", "tags": "tags", "converts": "convert", "pullRequests": "pr"}
        return {
            kind: [
                {"name": ref.split("/", 2)[2], "ref": ref, "targetCommit": commit_id}
                for ref, commit_id in repo.refs.items()
                if ref.startswith(f"refs/{prefix}/")
            ]
            for kind, prefix in kinds.items()
        }

    def _on_discussions(self, name, repo, revision, query, body):
        common_fields = {
            "createdAt": DATE,
            "status": "open",
            "repo": {"name": name, "type": "model"},
            "isPullRequest": True,
        }
        discussions = [
            {"title": repo.get_commit(ref).title, "num": int(ref.removeprefix("refs/pr/"))} | common_fields
            for ref in repo.refs
            if ref.startswith("refs/pr/")
        ]
        return {"count": len(discussions), "start": 0, "discussions": discussions}

    def _on_xet_write_token(self, name, repo, revision, query, body):
        url = f"{self.url}/cas"
        expiry = int(time.time()) + 3600
        connection_info = {"casUrl": url, "accessToken": "loopback", "exp": expiry}
        raise HubResponse(
            200, connection_info, X_Xet_Cas_Url=url, X_Xet_Access_Token="loopback", X_Xet_Token_Expiration=str(expiry)
        )

    def _on_super_squash(self, name, repo, revision, query, body):
        repo.add_commit(None, json.loads(body)["message"], repo.get_commit(revision).files)


@contextmanager
def serve_hub(home: Path) -> Iterator[Hub]:
    """Run an empty Hub, and point huggingface_hub at it, here and in subprocesses, with its cache under `home`."""
    from huggingface_hub import constants, hf_api

    hub = Hub()
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def respond(self) -> None:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            token = self.headers.get("Authorization", "").removeprefix("Bearer ")
            with lock:
                reply = hub.handle_request(self.command, self.path, token, body)
            if reply:
                self.send_response(reply.status)
                default_headers = {"Content-Type": "application/json", "Content-Length": str(len(reply.body))}
                for name, value in (default_headers | reply.headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else reply.body)

        do_GET = do_HEAD = do_POST = do_PUT = respond

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as monkeypatch:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
