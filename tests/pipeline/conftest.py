from tests.support.pairs import dataset  # noqa: F401
