import os
import uuid
from pathlib import Path

import pytest

from tests.s3_server import seaweedfs

# No test may reach a cloud, the hub, or the settings of whoever runs it.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_DEFAULT_REGION="us-east-1",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    GLOO_SOCKET_IFNAME="lo" if os.uname().sysname == "Linux" else "lo0",
    OMP_NUM_THREADS="1",
)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["RLHF_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def assets():
    """The folder of public data sets and upstream schemas, which is not part of the project."""
    folder = Path(os.environ.get("RLHF_TEST_ASSETS") or Path(__file__).parents[2] / "shared")
    if not (folder / "data").is_dir():
        pytest.skip("the public test data is absent: set RLHF_TEST_ASSETS to its folder")
    return folder


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """An empty s3:// prefix, with the environment set to reach it."""
    for name, value in s3_server.environment().items():
        monkeypatch.setenv(name, value)
    return f"s3://tests/{uuid.uuid4().hex}"


@pytest.fixture(params=["folder", "s3"])
def place(request, tmp_path):
    """An empty place for artifacts, of each kind."""
    return request.getfixturevalue("s3") if request.param == "s3" else str(tmp_path / "place")
