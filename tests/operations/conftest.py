import os
import subprocess
import uuid

import pytest
from folder import PRICED, SCRIPTED, Folder


@pytest.fixture(scope="session")
def new_database():
    """Gives the URL of an empty database each time that it is called."""
    if not (server := os.environ.get("PAVIO_TEST_POSTGRES")):
        pytest.fail("these tests need PostgreSQL; run them as `scripts/with-postgres pytest`")

    def create(options=""):
        name = f"test_{uuid.uuid4().hex}"
        subprocess.run(["psql", f"{server}/postgres", "-qc", f"CREATE DATABASE {name} {options}"], check=True)
        return f"{server}/{name}"

    return create


@pytest.fixture(scope="session")
def office(pavio, tmp_path_factory):
    """The folder of `operated`."""
    return Folder(pavio, tmp_path_factory.mktemp("operated") / "data")


@pytest.fixture(scope="session")
def operated(serve, office):
    """A server with keys, prices and full logging, whose own clients have an admin key."""
    flags = ("--max-context", 2048, "--kv-memory", "128MiB", "--log-content", "full", *PRICED)
    with serve(*SCRIPTED, *flags, data_dir=office.path, api_key=office.key("--admin").secret) as server:
        yield server
