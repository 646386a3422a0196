"""Commands, terminals, files and git, through the synchronous SDK."""

import hashlib
import io
import os
import urllib.request

import httpx
import pytest
from e2b import (
    CommandExitException,
    FileNotFoundException,
    FilesystemEventType,
    FileType,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    TimeoutException,
)
from waiting import until


def test_a_command_has_its_user_directory_and_environment(sandbox):
    ran = sandbox.commands.run("echo $B$C $USER $PWD; echo e >&2", envs={"C": "3"}, user="root", cwd="/tmp")
    assert (ran.stdout, ran.stderr, ran.exit_code) == ("23 root /tmp\n", "e\n", 0)
    assert sandbox.commands.run("echo $0", shell=["/bin/sh", "-c"]).stdout == "/bin/sh\n"
    with pytest.raises(CommandExitException) as failed:
        sandbox.commands.run("nosuchcmd")
    assert failed.value.exit_code == 127
    with pytest.raises(InvalidArgumentException, match="/nope"):
        sandbox.commands.run("true", cwd="/nope")


def test_a_command_reads_the_profile(sandbox):
    sandbox.files.write(".local/bin/greet", "#!/bin/sh\necho hello")
    assert sandbox.commands.run("chmod +x .local/bin/greet; greet").stdout == "hello\n"


def test_output_is_whole(sandbox):
    assert len(sandbox.commands.run("seq 1 1000000", timeout=0).stdout) == 6_888_896
    assert sandbox.commands.run(r"printf '\xe2\x82'; sleep 0.3; printf '\xac'").stdout == "€"


def test_a_background_command_is_listed_fed_rejoined_and_killed(sandbox):
    cat = sandbox.commands.run("cat", background=True, stdin=True, cwd="/tmp", timeout=0)
    [listed] = [each for each in sandbox.commands.list() if each.pid == cat.pid]
    assert (listed.args[-1], listed.cwd) == ("cat", "/tmp")
    again = sandbox.commands.connect(cat.pid, timeout=0)
    cat.send_stdin("a")
    sandbox.commands.stream_input(cat.pid, ["b", b"c"])
    cat.close_stdin()
    assert cat.wait().stdout == again.wait().stdout == "abc"
    assert not sandbox.commands.kill(cat.pid)
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(cat.pid)

    sleeper = sandbox.commands.run("sleep 301 & sleep 302 & wait", background=True, timeout=0)
    assert sleeper.kill()
    with pytest.raises(CommandExitException) as killed:
        sleeper.wait()
    assert killed.value.exit_code == -1


def test_a_time_out_ends_the_command(sandbox):
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 303", timeout=1)
    until(lambda: sandbox.commands.run("pgrep -cx sleep || true").stdout == "0\n")


def test_a_terminal_is_resized(sandbox):
    terminal, shown = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=0), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=123))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    assert terminal.wait(on_pty=shown.append).exit_code == 0
    assert b"30 123" in b"".join(shown)


@pytest.mark.parametrize("how", [{}, {"use_octet_stream": True}, {"gzip": True}])
def test_a_file_comes_back_as_it_was_sent(sandbox, how):
    data, path = os.urandom(1 << 20), "/home/user/a b/é+&%.bin"
    written = sandbox.files.write(path, io.BytesIO(data), metadata={"kind": "noise"}, **how)
    assert (written.path, written.metadata) == (path, {"kind": "noise"})
    assert sandbox.commands.run(f"sha256sum <'{path}'").stdout[:64] == hashlib.sha256(data).hexdigest()
    assert b"".join(sandbox.files.read(path, format="stream")) == data


def test_the_user_owns_what_is_written_anywhere(sandbox):
    sandbox.files.write_files([{"path": "/srv/x/one", "data": ""}, {"path": "/srv/x/y/two", "data": "2"}])
    sandbox.commands.run("ln -s y /srv/x/link")
    listed = [(each.path, each.type, each.owner) for each in sandbox.files.list("/srv/x", depth=2)]
    assert listed == [
        ("/srv/x/link", FileType.SYMLINK, "user"),
        ("/srv/x/one", FileType.FILE, "user"),
        ("/srv/x/y", FileType.DIR, "user"),
        ("/srv/x/y/two", FileType.FILE, "user"),
    ]
    assert sandbox.files.rename("/srv/x/one", "/srv/uno").permissions == "-rw-r--r--"
    assert [sandbox.files.make_dir("/srv/new") for _ in range(2)] == [True, False]
    sandbox.files.remove("/srv/x")
    assert not sandbox.files.exists("/srv/x")
    with pytest.raises(FileNotFoundException):
        sandbox.files.read("/srv/x/one")


def test_a_watcher_keeps_changes_until_it_is_asked(sandbox):
    sandbox.files.make_dir("watched")
    watcher = sandbox.files.watch_dir("watched", recursive=True, include_entry=True)
    sandbox.files.write("watched/deep/file", "text")
    written = [event for event in watcher.get_new_events() if event.type == FilesystemEventType.WRITE]
    assert [(event.name, event.entry.size) for event in written] == [("deep/file", 4)]
    sandbox.files.remove("watched/deep/file")
    assert [event.type for event in watcher.get_new_events()] == [FilesystemEventType.REMOVE]
    watcher.stop()


def test_a_signed_url_opens_one_path_for_one_purpose(sandbox):
    upload = sandbox.upload_url("signed.html", use_signature_expiration=600)
    assert httpx.post(upload, files={"file": b"<b>"}).json()[0]["path"] == "/home/user/signed.html"
    download = sandbox.download_url("signed.html")
    with urllib.request.urlopen(download) as reply:
        assert (reply.read(), reply.headers["Content-Disposition"]) == (b"<b>", "attachment")
    expired = sandbox.download_url("signed.html", use_signature_expiration=-1)
    for refused in [upload, expired, download.replace("signed.html", ".bashrc"), download + "&username=root"]:
        assert httpx.get(refused).status_code == 401


def test_git_helpers_commit_and_clone(sandbox):
    sandbox.git.init("repository", initial_branch="main")
    sandbox.files.write("repository/file", "text")
    sandbox.git.add("repository", all=True)
    sandbox.git.commit("repository", "Add a file", author_name="Agent", author_email="agent@example.test")
    sandbox.git.clone("/home/user/repository", "copy")
    assert sandbox.git.status("copy").current_branch == "main"
    assert sandbox.files.read("copy/file") == "text"


def test_metrics_follow_the_guest(sandbox):
    latest = sandbox.get_metrics()[-1]
    assert 0 < latest.mem_used < latest.mem_total <= 512 << 20
    assert 0 < latest.disk_used < latest.disk_total <= 4 << 30
