import re

import pytest

from tests.support import run_python

pytestmark = pytest.mark.slow


def test_tabular_parquet(cluster, tmp_path):
    env = {"DASK_SCHEDULER_ADDRESS": cluster.scheduler_address}
    run = run_python("examples/tabular_parquet.py", "--epochs=5", "--output", tmp_path, env=env)
    guess, model = map(float, re.findall(r"accuracy (\S+)", run.stdout))
    assert model > 0.8 > guess
    clinton, dole = map(float, re.findall(r"mean score (\S+)", run.stdout))
    assert clinton < 0.3 < 0.7 < dole


def test_forecast_windows(cluster):
    env = {"DASK_SCHEDULER_ADDRESS": cluster.scheduler_address}
    run = run_python("examples/forecast_windows.py", "--epochs=5", env=env)
    repeated, model = map(float, re.findall(r"mean error (\S+)", run.stdout))
    assert model < repeated / 2
