from tests.support.bare import bare_cluster, client, spare_worker  # noqa: F401
