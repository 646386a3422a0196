"""Python, in an IPython kernel."""

import ast
import math
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import zmq
from jupyter_client.connect import write_connection_file
from jupyter_client.session import Session

from . import identity
from .cell import RUN_DIR, Cell, Client, Line, Minder, Runner, error, output
from .extension import CHART, DATA, ENV

FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    DATA: "data",
    CHART: "chart",
}
OPTIONS = [
    "--ext=bulkhead_interpreter.extension",
    "--colors=NoColor",
    # Its database would be shared by all kernels, and keep every cell on the disk.
    "--HistoryManager.enabled=False",
]
# Messages that wait for a slow client. The kernel drops what is beyond.
MAX_QUEUED = 200_000
GREET_AGAIN_MS = 1000

Message = dict[str, Any]


class Python(Runner):
    def __init__(self, cwd: str) -> None:
        self.dir = tempfile.mkdtemp(dir=RUN_DIR)
        key = secrets.token_hex().encode()
        file, ports = write_connection_file(f"{self.dir}/kernel.json", ip=f"{self.dir}/s", transport="ipc", key=key)
        command = [sys.executable, "-Xfrozen_modules=off", "-P", "-m", "ipykernel_launcher", "-f", file, *OPTIONS]
        quiet = subprocess.DEVNULL
        env = os.environ | identity.variables()
        super().__init__(
            subprocess.Popen(command, cwd=cwd, env=env, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)
        )
        self.session = Session(key=key)
        self.shell = zmq.Context.instance().socket(zmq.DEALER)
        self.shell.connect(f"ipc://{self.dir}/s-{ports['shell_port']}")
        self.iopub = zmq.Context.instance().socket(zmq.SUB)
        self.iopub.rcvhwm = MAX_QUEUED
        self.iopub.subscribe(b"")
        self.iopub.connect(f"ipc://{self.dir}/s-{ports['iopub_port']}")
        try:
            self.greet()
        except BaseException:
            self.close()
            raise

    def greet(self) -> None:
        """What the kernel publishes before it has our subscription is lost, so this asks until it hears."""
        while True:
            self.session.send(self.shell, "kernel_info_request")
            if self.ended in self.wait([self.shell, self.ended], None):
                raise self.death()
            self.shell.recv_multipart()
            if self.iopub.poll(GREET_AGAIN_MS):
                return

    def warm_up(self) -> None:
        code = "__import__('bulkhead_interpreter.extension').extension.warm_up()"
        request = self.execute(code, {}, silent=True)
        while not any(is_idle(message) for message in self.answers(request)):
            if self.ended in self.wait([self.iopub, self.ended], None):
                raise self.death()

    def run(self, cell: Cell, client: Client) -> None:
        request = self.execute(cell.code, cell.env, silent=False)
        minder = Minder(self, client)
        while True:
            others, timeout = minder.mind()
            ready = self.wait([self.iopub, *others], timeout)
            for message in self.answers(request):
                if is_idle(message):
                    return
                if line := translate(message["msg_type"], message["content"]):
                    client.send(line)
                minder.mind()
            if self.ended in ready:
                raise self.death()

    def execute(self, code: str, env: dict[str, str], silent: bool) -> str:
        # All that the replies say is also published.
        while self.shell.poll(0):
            self.shell.recv_multipart()
        content = {"code": code, "silent": silent, "allow_stdin": False, "stop_on_error": False}
        request = self.session.send(self.shell, "execute_request", content, metadata={ENV: env})
        return str(request["msg_id"])

    def answers(self, request: str) -> Iterator[Message]:
        while self.iopub.poll(0):
            _, message = self.session.recv(self.iopub)
            if message["parent_header"].get("msg_id") == request:
                yield message

    def wait(self, sources: list[Any], timeout_s: float | None) -> dict[Any, int]:
        poller = zmq.Poller()
        for source in sources:
            poller.register(source, zmq.POLLIN)
        return dict(poller.poll(None if timeout_s is None else math.ceil(timeout_s * 1000)))

    def close(self) -> None:
        super().close()
        self.shell.close(linger=0)
        self.iopub.close(linger=0)
        shutil.rmtree(self.dir, ignore_errors=True)


def is_idle(message: Message) -> bool:
    return bool(message["msg_type"] == "status" and message["content"]["execution_state"] == "idle")


def translate(kind: str, content: Message) -> Line | None:
    match kind:
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content["execution_count"]}
        case "stream":
            return output(content["name"], content["text"])
        case "error":
            return error(content["ename"], content["evalue"], "\n".join(content["traceback"]))
        case "execute_result" | "display_data" | "update_display_data":
            return result(content["data"], is_main=kind == "execute_result")
    return None


def result(data: Message, is_main: bool) -> Line:
    line: Line = {FORMATS[kind]: value for kind, value in data.items() if kind in FORMATS}
    if isinstance(text := line.get("text"), str):
        line["text"] = unquoted(text)
    for image in ("png", "jpeg", "pdf"):
        if isinstance(encoded := line.get(image), str):
            line[image] = encoded.replace("\n", "")
    if extra := {kind: value for kind, value in data.items() if kind not in FORMATS}:
        line["extra"] = extra
    return {"type": "result", "is_main_result": is_main, **line}


def unquoted(text: str) -> str:
    """A string is shown as itself, and not as Python would write it."""
    if len(text) < 2 or text[0] not in "'\"" or text[-1] != text[0]:
        return text
    try:
        value = ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text
    return value.encode(errors="replace").decode() if isinstance(value, str) else text
