"""Which sandbox this is. A process that began before a snapshot may wake in another one."""

import os
from pathlib import Path

# The guest daemon rewrites it at each start, in the form of /proc/PID/environ.
ENVIRON = Path("/run/bulkhead/environ")


def variables() -> dict[str, str]:
    try:
        entries = os.fsdecode(ENVIRON.read_bytes()).split("\0")
    except OSError:
        return {}
    return {name: value for name, _, value in (entry.partition("=") for entry in entries) if name}


class Identity:
    """Remembers what a process has been told, so that the changes which code makes itself stay."""

    def __init__(self) -> None:
        self.name = os.uname().nodename
        self.told: dict[str, str] = {}

    def has_moved(self) -> bool:
        """True once in each new sandbox, and not after a resume."""
        before, self.name = self.name, os.uname().nodename
        return self.name != before

    def news(self) -> dict[str, str]:
        before, self.told = self.told, variables()
        return {name: value for name, value in self.told.items() if before.get(name) != value}
