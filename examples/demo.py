"""Start a cluster on loopback, publish handwritten digits, and run train_ddp.py on two ranks.

They train through DaskDataLoader, and evaluate through the stock DataLoader.
The digits are E. Alpaydin and C. Kaynak's, from the UCI repository, as shipped in scikit-learn.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

from distributed import Client, LocalCluster
from sklearn.datasets import load_digits

import dask_torch_data as dtd


def torchrun(script, scheduler):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = {
        **os.environ,
        "DASK_SCHEDULER_ADDRESS": scheduler,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "torch.distributed.run", *flags, script]
    with subprocess.Popen(command, env=environment) as ranks:
        try:
            return ranks.wait()
        finally:
            ranks.terminate()  # torchrun passes this on to its ranks


def main():
    images, labels = load_digits(return_X_y=True)
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster):
        dtd.publish({"data": (images / 16).astype("float32"), "labels": labels})
        print(f"published {dtd.list_published()} on {cluster.scheduler_address}", flush=True)
        try:
            return torchrun(Path(__file__).with_name("train_ddp.py"), cluster.scheduler_address)
        finally:
            dtd.unpublish("data")
            dtd.unpublish("labels")


if __name__ == "__main__":
    sys.exit(main())
