import pytest

from kfp_rlhf.trainer.models.source import ModelSource
from tests import openmoe


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    return openmoe.write(tmp_path_factory.mktemp("published"))


@pytest.fixture(scope="session")
def adopted(published):
    """The same checkpoint, as the Auto classes take it."""
    return ModelSource.find(str(published)).fetch()
