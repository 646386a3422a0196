"""Sandboxes, snapshots and volumes, through the synchronous SDK."""

import pytest
from e2b import (
    CommandExitException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
    Volume,
)
from waiting import until

BOOT_ID = "/proc/sys/kernel/random/boot_id"


def listed(limit=None, order=None, **query):
    pages, found = Sandbox.list(query=SandboxQuery(**query), limit=limit, order=order), []
    while pages.has_next:
        found += [each.sandbox_id for each in pages.next_items()]
    return found


def test_a_sandbox_is_paused_forked_listed_and_killed():
    metadata = {"a&b=c": "1 + 1 = 100%"}
    sandbox = Sandbox.create(timeout=3600, metadata=metadata, lifecycle={"paused_retention": 7200})
    sleeper = sandbox.commands.run("sleep 3000", background=True, timeout=0)
    [fork] = sandbox.fork(timeout=3600)
    assert [each.pid for each in fork.commands.list()] == [sleeper.pid]

    assert [sandbox.pause(), sandbox.pause(), sandbox.is_running()] == [True, False, False]
    with pytest.raises(Exception, match="was not found"):
        sandbox.files.read(BOOT_ID)
    info = sandbox.get_info()
    assert (info.state, info.metadata) == (SandboxState.PAUSED, metadata)
    assert (info.paused_expires_at - info.end_at).total_seconds() == 7200
    ids = [sandbox.sandbox_id, fork.sandbox_id]
    assert listed(metadata=metadata, limit=1, order="asc") == listed(metadata=metadata, limit=1)[::-1] == ids
    assert listed(metadata=metadata, state=[SandboxState.PAUSED]) == ids[:1]
    assert listed(metadata=metadata, state=[SandboxState.RUNNING], template="base") == ids[1:]
    assert listed(metadata={"a&b=c": "other"}) == []

    sandbox.connect(timeout=3600)
    assert [each.pid for each in sandbox.commands.list()] == [sleeper.pid]
    end = sandbox.get_info().end_at
    assert Sandbox.connect(sandbox.sandbox_id, timeout=1).get_info().end_at == end
    assert [sandbox.kill(), sandbox.kill()] == [True, False]

    fork.set_timeout(0)
    assert not fork.is_running()
    with pytest.raises(SandboxNotFoundException):
        fork.connect()


def test_a_time_out_pauses_and_a_call_resumes():
    with Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as sandbox:
        sandbox.files.write("/dev/shm/kept", "in memory")
        sandbox.set_timeout(0)
        until(lambda: sandbox.get_metrics() == [])
        assert sandbox.get_info().state == SandboxState.PAUSED
        assert sandbox.files.read("/dev/shm/kept") == "in memory"
        assert sandbox.get_info().state == SandboxState.RUNNING

        snapshot = sandbox.create_snapshot(name="prepared")
    assert [each.snapshot_id for each in Sandbox.list_snapshots(name="prepared").next_items()] == [snapshot.snapshot_id]
    with Sandbox.create("prepared") as copy:
        assert copy.files.read("/dev/shm/kept") == "in memory"
    assert [Sandbox.delete_snapshot(snapshot.snapshot_id) for _ in range(2)] == [True, False]


def test_a_pause_without_memory_keeps_the_files():
    with Sandbox.create() as sandbox:
        sandbox.files.write("kept", "on disk")
        boot = sandbox.files.read(BOOT_ID)
        sandbox.pause(keep_memory=False)
        sandbox.connect(request_timeout=0)
        assert sandbox.files.read("kept") == "on disk"
        assert sandbox.files.read(BOOT_ID) != boot


def test_a_volume_has_its_files_with_and_without_a_sandbox():
    volume = Volume.create("shared")
    assert [each.name for each in Volume.list()] == ["shared"]
    assert volume.write_file("/in/a.txt", "from outside", mode=0o640).mode == 0o640
    with pytest.raises(Exception, match="exists"):
        volume.write_file("/in/a.txt", "again")
    assert listed() == []

    with Sandbox.create(volume_mounts={"/data": volume}) as sandbox:
        assert sandbox.commands.run("cat /data/in/a.txt; echo inside >/data/in/b.txt").stdout == "from outside"
        assert volume.read_file("/../in/b.txt") == "inside\n"
        assert volume.update_metadata("/in/b.txt", uid=0).uid == 0
        volume.remove("/in/a.txt")
        volume.make_dir("/x/y", force=True)
    assert [each.path for each in volume.list("/", depth=2)] == ["/in", "/in/b.txt", "/x", "/x/y"]
    assert Volume.destroy(volume.volume_id)


def test_network_rules_narrow_the_tenants():
    def reaches(name):
        try:
            return sandbox.commands.run(f"curl -sf http://{name}.e2b.test").exit_code == 0
        except CommandExitException:
            return False

    with Sandbox.create(network={"allow_out": ["one.e2b.test"], "deny_out": ["0.0.0.0/0"]}) as sandbox:
        assert (reaches("one"), reaches("two")) == (True, False)
        sandbox.update_network({})
        assert reaches("two")
        sandbox.update_network({"allow_internet_access": False})
        until(lambda: not reaches("one"))


@pytest.mark.parametrize(
    "options, words",
    [
        ({"template": "nope"}, "no such `template`"),
        ({"network": {"allow_out": ["elsewhere.test"]}}, "do not allow elsewhere.test"),
        ({"network": {"rules": {"a.test": [{"transform": {"headers": {"a": "b"}}}]}}}, "connector"),
        ({"iam": {"tokens": {"a": {"audience": "b", "token_type": "JWT-SVID"}}}}, "`iam`"),
        ({"metadata": {"bulkhead.users": "a"}}, "`bulkhead.user`"),
        ({"metadata": {"bulkhead.user": "nobody@example.test"}}, "`user`"),
        ({"metadata": {"bulkhead.connectors": "nope"}}, "nope"),
        ({"memory_mb": 1}, "memory"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, words):
    with pytest.raises(SandboxException, match=words):
        Sandbox.create(**options)
