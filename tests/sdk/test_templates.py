"""Template builds through E2B's Python SDK."""

import pytest
from e2b import Sandbox, Template, wait_for_file
from e2b.exceptions import BuildException


def test_a_template_is_built_tagged_used_and_deleted(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "index.txt").write_text("page")
    (tmp_path / "tool.sh").write_text("#!/bin/sh\necho tool $GREETING\n")
    template = (
        Template(file_context_path=tmp_path)
        .from_base_image()
        .set_envs({"GREETING": "hello", "PATH": "/opt/bin:$PATH"})
        .copy("tool.sh", "/opt/bin/", user="root", mode=0o755)
        .set_user("worker")
        .set_workdir("/app")
        .copy("site/*", "www")
        .run_cmd("echo made-by-$(whoami) | tee note")
        .set_start_cmd("touch /tmp/up; sleep 9999", wait_for_file("/tmp/up"))
    )
    lines = []
    built = Template.build(template, "sdk-built:v1", on_build_logs=lambda entry: lines.append(entry.message))
    assert lines.count("made-by-worker") == 1
    assert Template.exists("sdk-built") and Template.exists("base") and not Template.exists("never-built")

    assert Template.assign_tags("sdk-built:v1", ["default", "prod"]).build_id == built.build_id
    Template.remove_tags("sdk-built", "v1")
    assert [tag.tag for tag in Template.get_tags("sdk-built")] == ["default", "prod"]
    assert Template.get_info("sdk-built").default_build.build_id == built.build_id
    assert built.template_id in [each.template_id for each in Template.list().next_items()]
    assert [each.build_id for each in Template.list_builds("sdk-built").next_items()] == [built.build_id]

    with Sandbox.create("sdk-built:prod") as sandbox:
        result = sandbox.commands.run("tool.sh; pwd; cat note www/index.txt; ls /tmp/up")
        assert result.stdout == "tool hello\n/app\nmade-by-worker\npage/tmp/up\n"

    assert Template.delete("sdk-built") and not Template.delete("sdk-built")


def test_failures_are_explicit():
    with pytest.raises(BuildException, match="invalid username: 'nobody-here'"):
        Template.build(Template().from_base_image().run_cmd("whoami", user="nobody-here"), "sdk-failing")
    aws = Template().from_aws_registry("registry.invalid/x", access_key_id="a", secret_access_key="b", region="c")
    with pytest.raises(BuildException, match="does not support the credentials of AWS"):
        Template.build(aws, "sdk-failing")
    assert Template.delete("sdk-failing")
