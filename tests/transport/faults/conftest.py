from tests.support.faults import _little_read_ahead, _shell, dataset, shell  # noqa: F401
