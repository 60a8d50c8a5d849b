import re

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

from tests.support import ROOT

PATH = ROOT / "examples/explore.ipynb"


def test_it_is_stored_without_outputs():
    cells = nbformat.read(PATH, as_version=4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


@pytest.mark.slow
@pytest.mark.timeout(420)
def test_it_runs_in_a_real_kernel(tmp_path):
    notebook = nbformat.read(PATH, as_version=4)
    # A busy machine must not fail this test.
    patient = "from dask_torch_data import _html; _html.TIMEOUT_SECONDS = 30"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(patient))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    shown = [output.data for output in outputs if "data" in output]

    assert re.search(r"Publishing 'images' and 'labels' \[#+\] 10/10 chunks", printed)
    (view,) = [one["text/html"] for one in shown if "<DaskDataset" in one["text/plain"]]
    assert "<svg" in view and "data:image/png" in view
    assert any(one["text/plain"].startswith("<DaskDistributedSampler: ") for one in shown)
    assert sum("image/png" in one for one in shown) == 3
    assert "[rank 1] " in printed
    assert float(re.search(r"accuracy (\S+)", printed)[1]) > 0.8


@pytest.mark.slow
@pytest.mark.timeout(420)
def test_its_cluster_survives_the_stop_button(tmp_path):
    def run(code):
        def note(message):
            printed.append(text := message["content"].get("text", ""))
            if "press stop" in text:
                kernel.interrupt_kernel()

        printed = []
        reply = client.execute_interactive(code, output_hook=note, timeout=120)["content"]
        return reply.get("ename"), "".join(printed)

    cells = nbformat.read(PATH, as_version=4).cells
    start, publish, *_, tidy_up = [cell.source for cell in cells if cell.cell_type == "code"]
    workers = "import os; print(sorted(client.run(os.getpid).values()))"
    train = "import time; dtd.launch(lambda: (print('press stop'), time.sleep(300)), world_size=1)"
    read = "dataset = dtd.DaskDataset('images', 'labels'); print(dataset[:3][1])"
    kernel, client = start_new_kernel(cwd=tmp_path)
    try:
        assert run(start)[0] is run(publish)[0] is None
        before = run(workers)
        assert run(train)[0] == "KeyboardInterrupt"
        assert run(read) == (None, "[0 1 2]\n")
        assert run(workers) == before
        assert run(tidy_up)[0] is None
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
