"""Runs from the template's boot on, so that every sandbox begins with a warm kernel."""

import shutil
import signal
import sys

from .cell import RUN_DIR, Died
from .contexts import Contexts
from .python import Python
from .server import Server


def main() -> None:
    # Were it ignored here, the runners would inherit that and could not be interrupted.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    contexts = Contexts()
    server = Server(contexts)
    shutil.rmtree(RUN_DIR, ignore_errors=True)
    RUN_DIR.mkdir(mode=0o700)
    try:
        kernel = contexts.default("python").started()
        assert isinstance(kernel, Python)
        kernel.warm_up()
    except Died as death:
        # As in a very small sandbox. The first cell tries again, and reports what happens.
        print(f"The first kernel {death}", file=sys.stderr)
    (RUN_DIR / "ready").touch()
    server.serve_forever(poll_interval=3600)


main()
