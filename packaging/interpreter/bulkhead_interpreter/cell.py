"""What every language's runner is given, and what it offers."""

import os
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

# Not in /tmp, which code likes to empty.
RUN_DIR = Path("/dev/shm/.bulkhead-interpreter")
INTERRUPT_EVERY_S = 5
MAX_INTERRUPTS = 6

Line = dict[str, object]


@dataclass(frozen=True)
class Cell:
    code: str
    env: dict[str, str]


class Client(Protocol):
    def send(self, line: Line) -> None:
        """Does nothing once the client has gone."""

    def is_gone(self) -> bool:
        """Whether it has hung up."""

    def fileno(self) -> int:
        """Becomes readable when it does."""


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Died(Exception):
    """The process that holds a context's state has ended."""


def output(stream: str, text: str) -> Line:
    return {"type": stream, "text": text, "timestamp": time.time_ns()}


def error(name: str, value: str, traceback: str = "") -> Line:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


class Runner:
    """A process, first in a group of its own, that runs one cell at a time."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self.process = process
        # Becomes readable when the process ends.
        self.ended = os.pidfd_open(process.pid)

    def run(self, cell: Cell, client: Client) -> None:
        raise NotImplementedError

    def signal(self, number: signal.Signals) -> None:
        if self.process.returncode is None:
            try:
                os.killpg(self.process.pid, number)
            except (ProcessLookupError, PermissionError):
                pass

    def death(self) -> Died:
        status = self.process.wait()
        if status == -signal.SIGKILL:
            return Died("was killed, perhaps for lack of memory")
        return Died(f"ended with signal {-status}" if status < 0 else f"exited with status {status}")

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        self.process.wait()
        os.close(self.ended)


class Minder:
    """Interrupts a cell whose client has gone, and kills the runner if that does not help."""

    def __init__(self, runner: Runner, client: Client) -> None:
        self.runner, self.client = runner, client
        self.interrupts = 0
        self.due = 0.0

    def mind(self) -> tuple[list[int], float | None]:
        """Gives the descriptors to wait for besides the runner's output, and for how many seconds."""
        if not self.client.is_gone():
            return [self.runner.ended, self.client.fileno()], None
        if time.monotonic() >= self.due:
            self.interrupts += 1
            self.runner.signal(signal.SIGINT if self.interrupts <= MAX_INTERRUPTS else signal.SIGKILL)
            self.due = time.monotonic() + INTERRUPT_EVERY_S
        return [self.runner.ended], max(self.due - time.monotonic(), 0)
