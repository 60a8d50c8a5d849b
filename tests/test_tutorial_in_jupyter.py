import pytest
from jupyter_client.manager import start_new_kernel

from tests.support import ROOT
from tests.support.pages import python_of

WORKERS = "client.run(os.getpid)"
BUSY = "print('busy', flush=True); time.sleep(100)"


@pytest.mark.slow
def test_the_tutorials_cluster_survives_the_stop_button(tmp_path):
    def run(code, hook=lambda message: None):
        return kernel.execute_interactive(code, timeout=90, output_hook=hook)["content"]

    def stop_when_busy(message):
        if "busy" in message["content"].get("text", ""):
            manager.interrupt_kernel()

    start = python_of(ROOT / "docs/tutorial.md").partition("import dask.array")[0]
    manager, kernel = start_new_kernel(cwd=tmp_path)
    try:
        assert run(f"{start}\nimport os, time\nbefore = {WORKERS}")["status"] == "ok"
        assert run("data = client.scatter(range(4))")["status"] == "ok"
        assert run(BUSY, stop_when_busy)["ename"] == "KeyboardInterrupt"
        after = run(f"assert client.submit(sum, data).result(20) == 6 and {WORKERS} == before")
        assert after["status"] == "ok", after
        run("client.close()")
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
