"""The code interpreter, through E2B's Python SDK."""

import base64
import time

import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import AsyncSandbox, Sandbox


@pytest.fixture(scope="module")
def sandbox():
    # The first one boots the template, which a busy host may not manage within the SDK's time-out.
    while True:
        try:
            created = Sandbox.create(timeout=3600, envs={"REGION": "eu", "TZ": "Asia/Tokyo"})
            break
        except Exception as refusal:
            if "still starting" not in str(refusal):
                raise
    yield created
    created.kill()


def value(sandbox, code, **options):
    execution = sandbox.run_code(code, **options)
    assert execution.error is None, execution.error.traceback
    return execution.text


def test_state_output_and_errors(sandbox):
    first = sandbox.run_code("import os, sys\nx = 41\nprint('a\\u2028é'); print('b', file=sys.stderr)")
    assert ("".join(first.logs.stdout), "".join(first.logs.stderr)) == ("a\u2028é\n", "b\n")
    assert (first.results, first.execution_count) == ([], 1)
    assert value(sandbox, "x + 1") == "42"
    assert value(sandbox, "f'{os.getcwd()} {os.getuid()}'") == "/home/user 1000"
    assert sandbox.run_code("{'a': [1, None]}").results[0].json == {"a": [1, None]}
    assert "".join(sandbox.run_code("!echo shell").logs.stdout).strip() == "shell"
    many = sandbox.run_code("print('\\n'.join(map(str, range(200_000))))")
    assert "".join(many.logs.stdout).split() == list(map(str, range(200_000)))

    error = sandbox.run_code("x / 0").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "x / 0" in error.traceback and "\x1b" not in error.traceback
    assert sandbox.run_code("input()").error.name == "StdinNotImplementedError"


def test_variables_of_the_sandbox_and_of_one_cell(sandbox):
    read = "import os, time; f'{os.getenv(\"REGION\")} {os.getenv(\"ONCE\")} {time.timezone}'"
    assert value(sandbox, read, envs={"REGION": "us", "ONCE": "it's"}) == "us it's -32400"
    assert value(sandbox, read) == "eu None -32400"
    with pytest.raises(SandboxException, match="env_vars"):
        sandbox.run_code("1", envs={"A=B": "c"})


def test_tables(sandbox):
    code = """
import pandas as pd
pd.DataFrame({"n": [1, 2], "x": [0.1, None], "day": pd.to_datetime(["2024-01-31", None])})"""
    [table] = sandbox.run_code(code).results
    assert table.data == {"n": [1, 2], "x": [0.1, None], "day": ["2024-01-31T00:00:00.000", None]}
    assert table.is_main_result and "<table" in table.html


def test_charts(sandbox):
    code = """
import datetime, matplotlib.pyplot as plt
figure, (line, bar, pie, box, dots) = plt.subplots(1, 5, dpi=30)
figure.suptitle("All")
line.plot([datetime.date(2024, 1, 1), datetime.date(2024, 1, 3)], [1, 4], label="sales")
line.set(title="Sales", ylabel="Weight (kg)")
bar.barh(["a", "b"], [3, 5], label="2024")
pie.pie([1, 3], labels=["few", "many"])
box.boxplot([[1, 2, 3, 4, 100], [5, 6, 7]], labels=["one", "two"])
dots.scatter([1, 2], [3, 4])
plt.show()"""
    [picture] = sandbox.run_code(code).results
    assert base64.b64decode(picture.png, validate=True).startswith(b"\x89PNG")
    line, bar, pie, box, dots = picture.chart.elements
    assert (picture.chart.title, line.title, line.x_scale, line.y_unit) == ("All", "Sales", "datetime", "kg")
    assert line.elements[0].points == [("2024-01-01T00:00:00", 1), ("2024-01-03T00:00:00", 4)]
    assert [(e.group, e.label, e.value) for e in bar.elements] == [("2024", "a", 3), ("2024", "b", 5)]
    assert [(e.label, round(e.angle)) for e in pie.elements] == [("few", 90), ("many", 270)]
    assert [(e.label, e.min, e.median, e.max, e.outliers) for e in box.elements] == [
        ("one", 1, 3, 4, [100]),
        ("two", 5, 6, 7, []),
    ]
    assert (dots.type, dots.elements[0].points) == ("scatter", [(1, 3), (2, 4)])


def test_a_cell_ends_with_its_client(sandbox):
    for language, endless in (("python", "kept = 1\nwhile True: pass"), ("bash", "kept=1; while :; do sleep 9; done")):
        sandbox.run_code("", language=language)

        def leave(_):
            time.sleep(1)
            raise TimeoutException("gone")

        begin = "print('began', flush=True)" if language == "python" else "echo began"
        with pytest.raises(TimeoutException):
            sandbox.run_code(f"{begin}\n{endless}", language=language, on_stdout=leave)
    assert value(sandbox, "kept") == "1"
    assert sandbox.run_code("echo $kept", language="bash").logs.stdout == ["1\n"]


def test_bash_and_other_languages(sandbox):
    sandbox.run_code("cd /tmp; greet() { echo \"$1 $REGION $ONCE $PWD\"; }", language="bash")
    execution = sandbox.run_code("greet hi; echo no >&2; (exit 3)", language="bash", envs={"ONCE": "$(x)'"})
    assert (execution.logs.stdout, execution.logs.stderr) == (["hi eu $(x)' /tmp\n"], ["no\n"])
    assert (execution.error.name, execution.error.value) == ("ExitStatus", "3")
    assert sandbox.run_code("greet again", language="bash").logs.stdout == ["again eu  /tmp\n"]
    assert sandbox.run_code("exit 7", language="bash").error.name == "KernelDied"
    assert sandbox.run_code("pwd", language="bash").logs.stdout == ["/home/user\n"]
    with pytest.raises(SandboxException, match="not supported"):
        sandbox.run_code("1", language="r")


async def test_each_sandbox_has_its_own_random_state_and_keeps_it(sandbox):
    draw = "f'{random.random()} {numpy.random.rand()}'"
    seed = "import numpy, random; random.seed(1); numpy.random.seed(1)"
    seeded = value(sandbox, f"{seed}; {draw}")
    value(sandbox, seed)
    forks = sandbox.fork(count=2)
    try:
        drawn = [seeded] + [value(fork, draw) for fork in forks]
        assert len(set(" ".join(drawn).split())) == 6
    finally:
        for fork in forks:
            fork.kill()
    sandbox.pause()
    resumed = await AsyncSandbox.connect(sandbox.sandbox_id, timeout=3600)
    assert (await resumed.run_code(draw)).text == seeded


def test_contexts_and_a_dead_kernel(sandbox):
    value(sandbox, "mine = 1")
    context = sandbox.create_code_context(cwd="/tmp", request_timeout=600)
    assert context in sandbox.list_code_contexts()
    assert value(sandbox, "import os; f\"{os.getcwd()} {'mine' in dir()}\"", context=context) == "/tmp False"
    death = sandbox.run_code("os.kill(os.getpid(), 9)", context=context).error
    assert death.name == "KernelDied" and "memory" in death.value
    assert value(sandbox, "'os' in dir()", context=context) == "False"
    assert value(sandbox, "mine") == "1"
    sandbox.remove_code_context(context)
    with pytest.raises(NotFoundException):
        sandbox.run_code("1", context=context)
    with pytest.raises(SandboxException, match="cwd"):
        sandbox.create_code_context(cwd="/nope")
