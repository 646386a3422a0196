"""The HTTP routes. Only the appliance, which has checked the caller, and the sandbox itself can reach them."""

import json
import socket
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from .cell import Cell, Line, Refusal
from .contexts import Contexts

ADDRESS = ("127.0.0.1", 49999)
MAX_BODY_BYTES = 32 << 20


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, contexts: Contexts) -> None:
        super().__init__(ADDRESS, Handler)
        self.contexts = contexts


class Stream:
    """A response of JSON lines."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.is_broken = False

    def send(self, line: Line) -> None:
        # In ASCII, since some clients split lines at U+2028 too.
        self.chunk(json.dumps(line).encode() + b"\n")

    def chunk(self, data: bytes) -> None:
        try:
            self.connection.sendall(b"%x\r\n%b\r\n" % (len(data), data))
        except OSError:
            self.is_broken = True

    def is_gone(self) -> bool:
        try:
            self.is_broken = self.is_broken or not self.connection.recv(4096, socket.MSG_DONTWAIT)
        except BlockingIOError:
            pass
        except OSError:
            self.is_broken = True
        return self.is_broken

    def fileno(self) -> int:
        return self.connection.fileno()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def answer(self) -> None:
        try:
            self.route(self.read_body())
        except Refusal as refusal:
            self.reply(refusal.status, str(refusal).encode(errors="replace"), "text/plain; charset=utf-8")

    do_GET = do_POST = do_DELETE = answer

    def route(self, body: dict[str, object]) -> None:
        contexts = self.server.contexts
        value: object = {}
        match self.command, *map(unquote, self.path.partition("?")[0].strip("/").split("/")):
            case "POST", "execute":
                return self.execute(body)
            case "GET", "health":
                pass
            case "GET", "contexts":
                value = contexts.describe()
            case "POST", "contexts":
                value = contexts.create(text(body, "language"), text(body, "cwd")).describe()
            case "DELETE", "contexts", id:
                contexts.remove(id)
            case "POST", "contexts", id, "restart":
                contexts.find(id).restart()
            case _:
                raise Refusal(404, "the code interpreter has no such route")
        self.reply(200, json.dumps(value).encode(), "application/json")

    def execute(self, body: dict[str, object]) -> None:
        code, id, language = text(body, "code"), text(body, "context_id"), text(body, "language")
        if code is None:
            raise Refusal(400, "`code` is missing")
        if id and language:
            raise Refusal(400, "give `context_id` or `language`, and not both")
        cell = Cell(code, variables(body.get("env_vars") or {}))
        context = self.server.contexts.find(id) if id else self.server.contexts.default(language)
        self.begin(200, "application/x-ndjson", ("Transfer-Encoding", "chunked"))
        stream = Stream(self.connection)
        context.run(cell, stream)
        stream.chunk(b"")

    def read_body(self) -> dict[str, object]:
        try:
            if self.headers["Transfer-Encoding"]:
                data = bytearray()
                while size := int(self.rfile.readline(64).partition(b";")[0], 16):
                    data += self.rfile.read(within_limit(len(data), size))
                    self.rfile.readline(2)
                self.rfile.readline(2)
            else:
                data = bytearray(self.rfile.read(within_limit(0, int(self.headers["Content-Length"] or 0))))
            body = json.loads(data or b"{}")
        except (ValueError, RecursionError):
            body = None
        if not isinstance(body, dict):
            raise Refusal(400, "the body must be a JSON object")
        return body

    def begin(self, status: int, kind: str, framing: tuple[str, str]) -> None:
        self.send_response_only(status)
        for name, value in (("Content-Type", kind), ("Connection", "close"), framing):
            self.send_header(name, value)
        self.end_headers()

    def reply(self, status: int, body: bytes, kind: str) -> None:
        self.begin(status, kind, ("Content-Length", str(len(body))))
        self.wfile.write(body)


def within_limit(so_far: int, size: int) -> int:
    if not 0 <= size <= MAX_BODY_BYTES - so_far:
        raise Refusal(413, f"a request may have {MAX_BODY_BYTES} bytes; upload data as a file")
    return size


def text(body: dict[str, object], name: str) -> str | None:
    value = body.get(name)
    if value is None or isinstance(value, str) and is_unicode(value):
        return value
    raise Refusal(400, f"`{name}` must be a string of whole characters")


def is_unicode(value: str) -> bool:
    return value.encode(errors="replace").decode() == value


def variables(env: object) -> dict[str, str]:
    if isinstance(env, dict) and all(
        isinstance(value, str) and name and "=" not in name and "\0" not in name + value and is_unicode(name + value)
        for name, value in env.items()
    ):
        return env
    raise Refusal(400, "`env_vars` must map names without `=` to strings, and have no NUL")
