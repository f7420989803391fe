import pytest

from kfp_rlhf.trainer.config.columns import ReadOptions
from kfp_rlhf.trainer.data.readers.formats import read_raw_rows
from tests import saving


@pytest.fixture
def read(tmp_path):
    """Gives the entries of a file with a name and a content."""

    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_raw_rows(name, tmp_path / name, ReadOptions(**options)))

    return read


@pytest.fixture
def source(tmp_path):
    return lambda *rows: saving.source(tmp_path / "a.jsonl", rows)
