from tests.cluster.fixtures import api_server, cluster  # noqa: F401
