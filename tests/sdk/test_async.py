"""What the asynchronous SDK does differently: it streams its watches, and reads commands as they run."""

import asyncio

import pytest
from e2b import AsyncSandbox, FilesystemEventType, PtySize


async def test_streams_run_side_by_side_and_end_with_their_sandbox():
    sandbox = await AsyncSandbox.create(timeout=3600)
    results = await asyncio.gather(*(sandbox.commands.run(f"echo {n}", timeout=0) for n in range(10)))
    assert [result.stdout for result in results] == [f"{n}\n" for n in range(10)]

    events = asyncio.Queue()
    watch = await sandbox.files.watch_dir(".", on_event=events.put_nowait, timeout=0)
    await sandbox.files.write("new", "text")
    while (event := await events.get()).type != FilesystemEventType.WRITE:
        pass
    assert await sandbox.files.read(event.name) == "text"
    await watch.stop()

    shown = []
    terminal = await sandbox.pty.create(PtySize(rows=24, cols=80), on_data=shown.append, timeout=0)
    await sandbox.pty.send_stdin(terminal.pid, b"echo $((6 * 7)); exit\n")
    await terminal.wait()
    assert b"42" in b"".join(shown)

    sleeper = await sandbox.commands.run("sleep 3000", background=True, timeout=0)
    assert await sandbox.kill()
    with pytest.raises(Exception, match="killed"):
        await sleeper.wait()
