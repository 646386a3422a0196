"""Runs inside each kernel: the sandbox's identity, a cell's variables, and tables and charts as data."""

import io
import json
import os
import random
import sys
import time
from collections.abc import Callable
from typing import Any

from . import charts
from .identity import Identity

DATA = "application/vnd.bulkhead.data+json"
CHART = "application/vnd.bulkhead.chart+json"
# In the metadata of an execute_request.
ENV = "bulkhead_env"
MAX_VALUES = 1_000_000


class Hooks:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.identity = Identity()
        self.hidden: dict[str, str | None] = {}
        # A cell can run others, as `%run` does.
        self.depth = 0

    def before(self, _info: object) -> None:
        self.depth += 1
        if self.depth > 1:
            return
        if self.identity.has_moved():
            reseed()
        adopt(self.identity.news())
        env = self.shell.kernel.get_parent().get("metadata", {}).get(ENV, {})
        self.hidden = {name: os.environ.get(name) for name in env}
        os.environ.update(env)

    def after(self, _result: object) -> None:
        self.depth = max(self.depth - 1, 0)
        while self.depth == 0 and self.hidden:
            name, value = self.hidden.popitem()
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def reseed() -> None:
    random.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def adopt(variables: dict[str, str]) -> None:
    os.environ.update(variables)
    # Python has read these two already.
    if "TZ" in variables:
        time.tzset()
    sys.path[:0] = [path for path in variables.get("PYTHONPATH", "").split(":") if path and path not in sys.path]


def table(frame: Any) -> object:
    if frame.size > MAX_VALUES:
        return None
    # By column, so that each keeps its type.
    return {
        str(name): json.loads(
            column.to_json(orient="values", date_format="iso", double_precision=15, default_handler=str)
        )
        for name, column in frame.items()
    }


def plain(value: Any) -> object:
    return json.loads(json.dumps(value, allow_nan=False)) if len(value) <= MAX_VALUES else None


def as_format(kind: str, describe: Callable[[Any], object]) -> Callable[[Any], dict[str, object]]:
    def bundle(value: Any) -> dict[str, object]:
        try:
            described = describe(value)
        except Exception:
            # The value still has its text or its picture.
            return {}
        return {} if described is None else {kind: described}

    return bundle


def load_ipython_extension(shell: Any) -> None:
    hooks = Hooks(shell)
    shell.events.register("pre_run_cell", hooks.before)
    shell.events.register("post_run_cell", hooks.after)
    formatter = shell.display_formatter.mimebundle_formatter
    # By name, so that a kernel which needs neither library loads neither.
    for module in ("pandas", "pandas.core.frame"):
        formatter.for_type_by_name(module, "DataFrame", as_format(DATA, table))
    formatter.for_type_by_name("matplotlib.figure", "Figure", as_format(CHART, charts.describe))
    for kind in (dict, list):
        formatter.for_type(kind, as_format("application/json", plain))


def warm_up() -> None:
    """Loads what a first table and a first chart need."""
    import pandas
    from matplotlib import pyplot

    frame = pandas.DataFrame({"a": [1.0, 2.0]})
    frame.to_html()
    frame.plot(title="a").figure.savefig(io.BytesIO(), format="png", bbox_inches="tight")
    pyplot.close("all")
