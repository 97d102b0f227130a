import pytest
from scripted_model import Cli, Model


@pytest.fixture
def model():
    with Model() as model:
        yield model
        model.shutdown()


@pytest.fixture
def agent(pavio, model, tmp_path):
    return Cli(pavio, tmp_path, f"{model.root}/v1")
