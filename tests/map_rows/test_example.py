import re

import pytest

from tests.support import torchrun

pytestmark = pytest.mark.slow


@pytest.mark.timeout(330)  # two jobs, each with a limit of its own
def test_a_resumed_job_repeats_the_pixels_on_other_ranks_and_learns(cluster, tmp_path):
    def steps(*options, **job):
        paths = tmp_path / "photos", tmp_path / "run.pt"
        printed = torchrun("examples/image_folder.py", *paths, *options, **job).stdout
        assert "240 images of across, checked, down" in printed
        found = re.findall(r"step (\d+): pixels (\w+), loss (\S+)", printed)
        return {int(step): (pixels, float(loss)) for step, pixels, loss in found}

    # The last checkpoint is from step 12, which is in the middle of the second epoch.
    first = steps("--stop-at=15", ranks=2, scheduler=cluster.scheduler_address)
    resumed = steps(ranks=1)  # with no cluster
    assert list(first) == list(range(1, 16)) and list(resumed) == list(range(13, 61))
    assert all(first[step][0] == resumed[step][0] for step in range(13, 16))
    assert len({pixels for pixels, _ in (first | resumed).values()}) == 60
    assert resumed[60][1] < first[1][1] / 4
