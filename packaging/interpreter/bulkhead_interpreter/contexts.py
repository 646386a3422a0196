"""Contexts: each has its own process, and so its own state."""

import os
import signal
import threading
import uuid
from collections.abc import Callable
from pathlib import Path

from .bash import Bash
from .cell import Cell, Client, Died, Refusal, Runner, error, output
from .python import Python

LANGUAGES: dict[str, Callable[[str], Runner]] = {"python": Python, "bash": Bash}
HOME = Path.home()
MAX_CONTEXTS = 64


class Context:
    def __init__(self, language: str, cwd: str) -> None:
        self.id, self.language, self.cwd = str(uuid.uuid4()), language, cwd
        self.runner: Runner | None = None
        # Held for as long as a cell runs.
        self.turn = threading.Lock()
        self.is_removed = False
        # Why the state is gone, until a client has been told.
        self.loss: str | None = None

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    def run(self, cell: Cell, client: Client) -> None:
        with self.turn:
            if client.is_gone():
                return
            if self.runner and self.runner.process.poll() is not None:
                self.lose(self.runner.death())
            if self.loss:
                client.send(output("stderr", f"{self.loss}\n"))
                self.loss = None
            try:
                self.started().run(cell, client)
            except Died as death:
                client.send(error("KernelDied", self.lose(death)))
                if not client.is_gone():
                    self.loss = None

    def restart(self) -> None:
        self.kill()
        with self.turn:
            self.discard()
            self.loss = None
            try:
                self.started()
            except Died as death:
                raise Refusal(500, f"the context's process {death}") from None

    def remove(self) -> None:
        self.is_removed = True
        self.kill()
        with self.turn:
            self.discard()

    def started(self) -> Runner:
        if self.is_removed:
            raise Died("was removed")
        try:
            self.runner = self.runner or LANGUAGES[self.language](self.cwd)
        except OSError as cause:
            raise Died(f"could not start: {cause}") from None
        return self.runner

    def lose(self, death: Died) -> str:
        self.discard()
        self.loss = f"The context's process {death}. Its variables are lost; a new process takes its place."
        return self.loss

    def kill(self) -> None:
        if runner := self.runner:
            runner.signal(signal.SIGKILL)

    def discard(self) -> None:
        runner, self.runner = self.runner, None
        if runner:
            runner.close()


class Contexts:
    def __init__(self) -> None:
        self.all: dict[str, Context] = {}
        self.defaults: dict[str, Context] = {}
        self.lock = threading.RLock()

    def create(self, language: str | None, cwd: str | None) -> Context:
        directory = HOME / (cwd or "")
        if not os.path.isdir(directory) or not os.access(directory, os.X_OK):
            raise Refusal(400, f"`cwd` is no directory that can be entered: {directory}")
        context = self.add(known(language), str(directory))
        try:
            context.restart()
        except Refusal:
            self.remove(context.id)
            raise
        return context

    def default(self, language: str | None) -> Context:
        name = known(language)
        with self.lock:
            if name not in self.defaults or self.defaults[name].id not in self.all:
                self.defaults[name] = self.add(name, str(HOME))
            return self.defaults[name]

    def find(self, id: str) -> Context:
        with self.lock:
            if id not in self.all:
                raise Refusal(404, f"context {id} was not found")
            return self.all[id]

    def describe(self) -> list[dict[str, str]]:
        with self.lock:
            return [context.describe() for context in self.all.values()]

    def remove(self, id: str) -> None:
        with self.lock:
            context = self.all.pop(self.find(id).id)
        context.remove()

    def add(self, language: str, cwd: str) -> Context:
        with self.lock:
            if len(self.all) >= MAX_CONTEXTS:
                raise Refusal(409, f"a sandbox has at most {MAX_CONTEXTS} contexts; remove one")
            context = Context(language, cwd)
            self.all[context.id] = context
            return context


def known(language: str | None) -> str:
    name = (language or "python").strip().lower()
    if name not in LANGUAGES:
        raise Refusal(400, f"the language {language!r} is not supported; use {' or '.join(LANGUAGES)}")
    return name
