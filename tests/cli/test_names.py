import json

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from click.testing import CliRunner
from distributed import wait

import dask_torch_data as dtd
from dask_torch_data._cli import main
from dask_torch_data._cluster.session import SchedulerSession
from tests.support import wait_until


def test_list_shows_every_kind_of_name(shell):
    assert shell.json("list") == []
    dtd.publish("array", da.zeros((100, 4), chunks=(30, 2), dtype="float32"))
    dtd.publish("filtered", (x := da.arange(10, chunks=4))[x > 2])
    dtd.publish("frame", pd.DataFrame({"a": range(7), "b": list("abcdefg")}))
    dtd.publish("recipe", da.ones((10**9, 100), chunks=(10**7, 100)), persist=False)
    dtd.publish("series", pd.Series([1.0, 2.0]))
    dtd.publish("sparse", scipy.sparse.eye_array(5, format="csr"))
    wait(theirs := da.ones(8, chunks=4).persist())
    shell.client.publish_dataset(theirs=theirs, words={"a": 1})

    listed = {one["name"]: (one["kind"], one["shape"], one["state"]) for one in shell.json("list")}
    assert listed == {
        "array": ("array", [100, 4], "in memory"),
        "filtered": ("array", [7], "in memory"),
        "frame": ("dataframe", [7, 2], "in memory"),
        "recipe": ("array", [10**9, 100], "on demand"),
        "series": ("series", [2], "in memory"),
        "sparse": ("sparse array", [5, 5], "in memory"),
        "theirs": ("array", [8], "in memory"),
        "words": ("dict", None, "on the scheduler"),
    }
    lines = shell("list").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["NAME", *listed]
    assert "1,000,000,000 x 100" in lines[4] and "745.06 GiB" in lines[4]


def test_describe_tells_where_the_chunks_are(shell):
    x = dtd.publish("x", da.zeros((100, 4), chunks=(25, 4), dtype="float32"))
    facts = shell.json("describe", "x")
    assert (facts["dtype"], facts["chunks"], facts["bytes"]) == ("float32", 4, 1600)
    holders = [worker for workers in shell.client.who_has(x).values() for worker in workers]
    assert facts["workers"] == {
        worker: {"chunks": holders.count(worker), "bytes": 400 * holders.count(worker)}
        for worker in holders
    }
    text = shell("describe", "x").stdout
    assert "100 x 4" in text and "4 of 400 B" in text and holders[0] in text


def test_describe_computes_nothing(shell, tmp_path):
    def load(block):
        (tmp_path / "loaded").touch()
        return block

    x = da.arange(10, chunks=5).map_blocks(load, meta=np.empty(0, int))
    dtd.publish("x", x[x > 3], persist=False)
    facts = shell.json("describe", "x")
    assert (facts["shape"], facts["bytes"], facts["state"]) == ([None], None, "on demand")
    assert not (tmp_path / "loaded").exists()


def test_names_and_columns_cannot_steer_the_terminal(shell):
    name = "é\x1b[2J\nfake"
    dtd.publish(name, pd.DataFrame({"\x1b]0;title\a": [1]}))
    for command in (["list"], ["describe", name], ["check", name, "--seconds=0"]):
        args = [*command, "--scheduler", shell.client.scheduler.address]
        text = CliRunner().invoke(main, args, color=True).stdout
        assert "é\\x1b[2J\\nfake" in text and "\x1b" not in text
    assert shell.json("list")[0]["name"] == name


def test_a_value_that_cannot_be_loaded_hides_no_other_name(shell):
    class Foreign:
        def __reduce__(self):
            return __import__, ("a_package_that_is_not_here",)

    dtd.publish("x", np.arange(3))
    shell.client.publish_dataset(foreign=Foreign())
    foreign, x = shell.json("list")
    assert foreign["state"] == "unreadable" and "a_package_that_is_not_here" in foreign["problem"]
    assert x["state"] == "in memory"


def test_unpublish(shell):
    dtd.publish("images", np.arange(3))
    assert shell("unpublish", "images").stdout == "Unpublished 'images'\n"
    assert dtd.list_published() == []


@pytest.mark.parametrize("command", ["describe", "unpublish", "check"])
def test_a_wrong_name_is_answered_with_the_nearest(shell, command):
    dtd.publish("images", np.arange(3))
    assert "['images']" in shell.error(command, "imgaes")


def test_a_scheduler_file_finds_the_cluster(shell, tmp_path):
    dtd.publish("x", np.arange(3))
    file = tmp_path / "scheduler.json"
    file.write_text(json.dumps({"address": shell.client.scheduler.address}))
    assert "\nx " in CliRunner().invoke(main, ["list", "--scheduler", str(file)]).stdout


def test_describing_data_that_vanishes_right_after_the_scheduler_answered(shell, monkeypatch):
    def answer_then_lose(link, method, **arguments):
        reply = call(link, method, **arguments)
        shell.client.cancel([future], force=True)
        wait_until(lambda: future.key not in shell.client.cluster.scheduler.tasks)
        return reply

    (future,) = shell.client.scatter([np.arange(5)], hash=False)
    shell.client.publish_dataset(x=da.Array({("x", 0): future}, "x", ((5,),), dtype=int))
    call = SchedulerSession.call
    monkeypatch.setattr(SchedulerSession, "call", answer_then_lose)
    assert [shell.json("describe", "x")["state"] for _ in range(2)] == ["in memory", "lost"]
