"""Calls the tools through the official client, which checks each result against the tool's schema."""

import asyncio
import base64
import contextlib
import functools
import json
import os
import ssl
import sys

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client


@contextlib.asynccontextmanager
async def connect(mode, version):
    http = httpx2.AsyncClient(
        headers={"Authorization": f"Bearer {os.environ['BULKHEAD_API_KEY']}"},
        verify=ssl.create_default_context(cafile=os.environ["BULKHEAD_CA"]),
        timeout=300,
    )
    transport = streamable_http_client(f"{os.environ['BULKHEAD_URL']}/mcp", http_client=http)
    async with http, Client(transport, mode=mode) as client:
        assert client.protocol_version == version
        yield client


async def use(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result
    assert json.loads(result.content[0].text) == result.structured_content
    return result.structured_content


async def refused(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error, result
    return result.content[0].text


async def commands(call, fail):
    ran = await call("run_command", command="cat; echo $A$B; pwd >&2; exit 3", stdin="€", env={"B": "2"}, cwd="/tmp")
    assert (ran["stdout"], ran["stderr"], ran["exit_code"], ran["truncated"]) == ("€12\n", "/tmp\n", 3, False)
    long = await call("run_command", command="seq 100000")
    assert long["truncated"] and len(long["stdout"]) < 33000
    assert long["stdout"].startswith("1\n2\n") and long["stdout"].endswith("\n100000\n")
    assert (await call("run_command", command="sleep 999", timeout_s=1))["timed_out"]

    job = {"command_id": (await call("run_command", command="echo up; sleep 999", background=True))["command_id"]}
    while not (seen := await call("get_command_output", **job))["stdout"]:
        await asyncio.sleep(0.1)
    assert (seen["stdout"], seen["exit_code"]) == ("up\n", None)
    await call("kill_command", **job)
    while (end := await call("get_command_output", **job, offset=seen["next_offset"]))["exit_code"] is None:
        await asyncio.sleep(0.1)
    assert (end["stdout"], end["exit_code"]) == ("", 137)

    assert "/nope" in await fail("run_command", command="true", cwd="/nope")
    assert "missing field `command`" in await fail("run_command")
    assert "unknown field `cmd`" in await fail("run_command", cmd="true")
    assert "from 1 to 3600" in await fail("run_command", command="true", timeout_s=0)


async def files(client, sandbox, call, fail):
    text = "a€" * 40000
    assert await call("write_file", path="d/text", content=text) == {"file_bytes": 160000}
    parts = [await call("read_file", path="d/text", max_bytes=65535)]
    while offset := parts[-1]["next_offset"]:
        parts.append(await call("read_file", path="d/text", offset=offset, max_bytes=65535))
    assert len(parts) == 3 and "".join(part["text"] for part in parts) == text

    binary, picture = (base64.b64encode(data).decode() for data in (b"\0\xff\xe2", b"\x89PNG" + bytes(300000)))
    await call("write_file", path="d/binary", content=binary, is_base64=True)
    assert (await call("read_file", path="d/binary"))["base64"] == binary
    await call("write_file", path="d/picture", content=picture, is_base64=True)
    image = (await client.call_tool("read_file", {"sandbox_id": sandbox, "path": "d/picture"})).content[1]
    assert (image.type, image.mime_type, image.data) == ("image", "image/png", picture)
    await call("write_file", path="d/empty", content="")
    assert (await call("read_file", path="d/empty"))["text"] == ""

    listed = (await call("list_files", path="d"))["entries"]
    assert [entry["bytes"] for entry in listed] == [3, 0, 300004, 160000]
    assert "directory" in [entry["kind"] for entry in (await call("list_files"))["entries"]]
    assert (await fail("read_file", path="nope")).startswith("file_not_found: ")
    assert (await fail("write_file", path="/etc/x", content="")).startswith("permission_denied: ")
    assert "not base64" in await fail("write_file", path="d/text", content="!", is_base64=True)


async def sandboxes():
    async with connect("legacy", "2025-11-25") as old, connect("auto", "2026-07-28") as new:
        tools = (await old.list_tools()).tools
        assert tools == (await new.list_tools()).tools
        harmless = {tool.name for tool in tools if tool.annotations.read_only_hint}
        assert "read_file" in harmless and "run_command" not in harmless

        sandbox = (await use(old, "create_sandbox", env={"A": "1"}, metadata={"for": "mcp"}))["sandbox_id"]

        def bound(client):
            return (functools.partial(how, client, sandbox_id=sandbox) for how in (use, refused))

        await commands(*bound(old))
        call, fail = bound(new)
        await files(new, sandbox, call, fail)

        fork = (await call("fork_sandbox"))["sandbox_id"]
        assert (await call("read_file", sandbox_id=fork, path="d/text", max_bytes=4))["text"] == "a€"
        assert (await call("suspend_sandbox"))["state"] == "suspended"
        listed = (await use(new, "list_sandboxes"))["sandboxes"]
        assert [(it["sandbox_id"], it["state"]) for it in listed] == [(fork, "running"), (sandbox, "suspended")]
        assert (await call("resume_sandbox"))["metadata"] == {"for": "mcp"}
        await call("delete_sandbox")
        assert await fail("list_files") == await fail("list_files", sandbox_id="../x")
        assert (await refused(new, "create_sandbox", template="nope")).startswith("unknown_template: ")
        assert "base" in (await use(new, "list_templates"))["templates"]
        assert "`code-interpreter-v1`" in await fail("run_code", sandbox_id=fork, code="1")
        print(sandbox)


async def interpreter():
    async with connect("auto", "2026-07-28") as client:
        sandbox = (await use(client, "create_sandbox", template="code-interpreter-v1"))["sandbox_id"]
        run = functools.partial(use, client, "run_code", sandbox_id=sandbox, timeout_s=280)
        assert (await run(code="x = 6; print('set')"))["stdout"] == "set\n"
        assert (await run(code="x * 7"))["result"] == "42"
        assert (await run(code="1 / 0"))["error"].startswith("ZeroDivisionError: ")
        assert (await run(code="print('x' * 99999)"))["truncated"]
        chart = {"code": "import matplotlib.pyplot as plt; plt.plot([1, x]); plt.show()", "timeout_s": 280}
        image = (await client.call_tool("run_code", {"sandbox_id": sandbox, **chart})).content[1]
        assert image.mime_type == "image/png" and base64.b64decode(image.data, validate=True)[1:4] == b"PNG"


asyncio.run(globals()[sys.argv[1]]())
