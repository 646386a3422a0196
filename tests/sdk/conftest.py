import pytest
from e2b import Sandbox


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox.create(timeout=3600, envs={"B": "2", "C": "2"}) as sandbox:
        yield sandbox
