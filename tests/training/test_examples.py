import re

import pytest

from tests.support import run_python

pytestmark = pytest.mark.slow


def test_federated(tmp_path):
    printed = run_python("examples/federated.py", "--ranks=2", "--rounds=3", "--output", tmp_path)
    accuracies = dict(re.findall(r"(.+): accuracy (\S+)", printed.stdout))
    assert float(accuracies["IID"]) > 0.8
    assert float(accuracies["IID"]) > float(accuracies["non-IID, shards"]) > 0.3
    assert (tmp_path / "federated.png").read_bytes().startswith(b"\x89PNG")


def test_sparse_linear(tmp_path):
    printed = run_python("examples/sparse_linear.py", "--epochs=2", "--output", tmp_path).stdout
    assert float(re.search(r"test accuracy (\S+)", printed)[1]) > 0.75
    assert "same predictions on 2 and 3 shards: True" in printed
    assert (tmp_path / "sparse-linear-weights" / "manifest.json").exists()
