import socket
import uuid

import pytest
from folder import SCRIPTED, Folder
from provider import SECRET, Provider, providing


@pytest.fixture(scope="session")
def lasting_provider():
    with providing() as provider:
        yield provider


@pytest.fixture
def provider(lasting_provider):
    lasting_provider.requests, lasting_provider.replies = [], []
    lasting_provider.answer = Provider().answer
    return lasting_provider


@pytest.fixture(scope="session")
def closed_port():
    """It is bound, so that nothing else gets it, and does not listen."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


@pytest.fixture(scope="session")
def desk(pavio, tmp_path_factory):
    """The folder of `gateway`. Tests keep apart by making keys and routes of their own."""
    return Folder(pavio, tmp_path_factory.mktemp("gateway") / "data")


@pytest.fixture(scope="session")
def gateway(serve, desk, lasting_provider, closed_port):
    """The scripted model as `own`, and three upstreams. A token costs 1 and 2 here, and 10 and 20 there."""
    url = lasting_provider.url
    with serve(
        *(*SCRIPTED, "--name=own", "--max-context=1024", "--kv-memory=64MiB", "--log-content=full"),
        *(f"--upstream=hosted={url}/v1", f"--upstream=anthropic={url}", "--upstream-timeout=3s"),
        f"--upstream=down=http://127.0.0.1:{closed_port}/v1",
        *(
            "--price=own=1000000,2000000",
            "--price=hosted/*=10000000,20000000",
            "--price=anthropic/*=10000000,20000000",
        ),
        data_dir=desk.path,
        api_key=desk.key("--admin").secret,
        env={
            "PAVIO_UPSTREAM_HOSTED_KEY": SECRET,
            "PAVIO_UPSTREAM_ANTHROPIC_KEY": SECRET,
            "PAVIO_LOG": "trace",
        },
    ) as server:
        yield server


@pytest.fixture
def route(gateway, desk):
    """Sets a route, under an alias that no other test has unless it is given one."""

    def set_route(*flags, alias=None):
        alias = alias or f"gpt-{uuid.uuid4().hex[:8]}"
        desk.run("routes", "set", alias, *flags)
        return alias

    return set_route
