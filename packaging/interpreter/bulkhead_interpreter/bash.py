"""Bash, in one shell that keeps its variables, functions and directory."""

import codecs
import fcntl
import os
import re
import select
import shlex
import subprocess
import tempfile

from .cell import RUN_DIR, Cell, Client, Minder, Runner, error, output
from .identity import Identity

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class Bash(Runner):
    def __init__(self, cwd: str) -> None:
        self.identity = Identity()
        self.statuses, self.status_fd = os.pipe()
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            ["/bin/bash"],
            bufsize=0,
            cwd=cwd,
            env=os.environ | self.identity.news(),
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            pass_fds=[self.status_fd],
            start_new_session=True,
        )
        os.close(self.status_fd)
        super().__init__(process)
        assert process.stdout and process.stderr
        self.streams = {process.stdout.fileno(): "stdout", process.stderr.fileno(): "stderr"}
        self.decoders = {fd: codecs.getincrementaldecoder("utf-8")("replace") for fd in self.streams}
        self.count = 0
        # An interrupt ends the cell, and not the shell.
        self.tell("trap 'return 130 2>/dev/null' INT")

    def run(self, cell: Cell, client: Client) -> None:
        if bad := next((name for name in cell.env if not NAME.fullmatch(name)), None):
            client.send(error("InvalidVariable", f"bash cannot have a variable named {bad!r}"))
            return
        self.count += 1
        client.send({"type": "number_of_executions", "execution_count": self.count})
        if self.identity.has_moved():
            self.tell("RANDOM=$SRANDOM")
        if news := assignments(self.identity.news()):
            self.tell(f"export {news}")
        with tempfile.NamedTemporaryFile(dir=RUN_DIR, prefix="cell-") as file:
            file.write(cell.code.encode(errors="replace"))
            file.flush()
            fd = self.status_fd
            self.tell(f"{assignments(cell.env)} source {file.name} </dev/null {fd}>&-; echo $? >&{fd}")
            status = self.follow(client)
        if status != "0":
            client.send(error("ExitStatus", status))

    def follow(self, client: Client) -> str:
        minder = Minder(self, client)
        while True:
            others, timeout = minder.mind()
            ready, _, _ = select.select([*self.streams, self.statuses, *others], [], [], timeout)
            status = os.read(self.statuses, 64) if self.statuses in ready else None
            # One read empties a pipe, so nothing that came before the status is left behind.
            for fd in select.select(list(self.streams), [], [], 0)[0]:
                data = os.read(fd, fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ))
                if text := self.decoders[fd].decode(data):
                    client.send(output(self.streams[fd], text))
                elif not data:
                    del self.streams[fd]
            if status:
                return status.decode().strip()
            if status is not None or self.ended in ready:
                raise self.death()

    def tell(self, line: str) -> None:
        assert self.process.stdin
        try:
            self.process.stdin.write(os.fsencode(line + "\n"))
        except BrokenPipeError:
            raise self.death() from None

    def close(self) -> None:
        super().close()
        os.close(self.statuses)


def assignments(env: dict[str, str]) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in env.items() if NAME.fullmatch(name))
