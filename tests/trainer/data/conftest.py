import pytest

from kfp_rlhf.trainer.data.columns import Layout
from kfp_rlhf.trainer.data.readers.formats import read_entries
from tests import saving


@pytest.fixture
def read(tmp_path):
    """Gives the entries of a file with a name and a content."""

    def read(name, content, **layout):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_entries(name, tmp_path / name, Layout(**layout)))

    return read


@pytest.fixture
def source(tmp_path):
    return lambda *rows: saving.source(tmp_path / "a.jsonl", rows)
