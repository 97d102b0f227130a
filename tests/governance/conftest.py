import pytest
from folder import MODEL, PRICED, SCRIPTED, SMALL, Folder

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="session")
def shared(pavio, tmp_path_factory):
    """The folder of `governed`. Tests keep apart by making keys of their own."""
    return Folder(pavio, tmp_path_factory.mktemp("governed") / "data")


@pytest.fixture(scope="session")
def governed(serve, shared):
    """A server with prices and keys, whose own clients have an admin key. It logs all that it can."""
    with serve(
        *(*SCRIPTED, "--name", MODEL, "--name", "other-name", *SMALL, *PRICED),
        *("--embedding-model", EMBEDDING_MODEL, "--price", "all-MiniLM-L6-v2=3000000,0"),
        *("--redact", "MAT-[0-9]{5}"),
        data_dir=shared.path,
        api_key=shared.key("--admin").secret,
        env={"PAVIO_LOG": "trace"},
    ) as server:
        yield server


@pytest.fixture
def fresh(pavio, tmp_path):
    return Folder(pavio, tmp_path / "data")
