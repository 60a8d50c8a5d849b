"""One rank: runs the user's function or script, and reports how that went.

    rank.py PLAN FAILURE_FD RESULT_FD

A failure is one line of JSON. A result is a pickle, followed by ``COMPLETE``.
"""

from __future__ import annotations

import datetime
import faulthandler
import io
import json
import linecache
import os
import pickle
import re
import sys
import traceback
import types
from collections.abc import Callable
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

COMPLETE = b"complete"
LOST_PEER = re.compile(
    r"gloo/transport|Connection (closed|reset) by peer|NCCL (communicator|error)"
)

THIS_PROGRAM = sys.modules[__name__]  # kept alive once the user's code has become __main__


def main(plan_path: str, failure: int, result: int) -> None:
    for descriptor in (failure, result):
        os.set_inheritable(descriptor, False)
    faulthandler.enable()
    with open(plan_path, "rb") as file:
        plan = pickle.load(file)
    sys.path[:] = dict.fromkeys([*plan["path"], *sys.path, *plan["worker_path"]])
    pid = os.getpid()
    stage = "run"
    try:
        if plan["script"]:
            run_script(plan["script"], plan["argv"])
            return
        stage = "load"
        function, args, kwargs = load_call(plan.pop("call"), plan["cells"])
        stage = "run"
        value = call_in_group(partial(function, *args, **kwargs), plan["backend"], plan["gpu"])
        stage = "return"
        with open(result, "wb") as file:
            ResultPickler(file).dump(value)
            file.write(COMPLETE)
    except BaseException as error:
        if os.getpid() != pid or (isinstance(error, SystemExit) and not error.code):
            raise
        with open(failure, "w") as report:
            print(json.dumps(describe(error, stage, plan["origins"])), file=report)
        sys.exit(1)
    leave_group()


def become_main(path: str) -> types.ModuleType:
    """Make an empty ``__main__``, which spawned children fill by running ``path``."""
    module = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    module.__file__ = path
    return module


def run_script(path: str, argv: list[str]) -> None:
    sys.argv = [path, *argv]
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(become_main(path)))


def load_call(call: bytes, cells: dict[str, list[str]]) -> Any:
    del sys.argv[1:]
    for name, lines in cells.items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    send_definitions_by_value()
    module = become_main(__file__)
    unpickler = pickle.Unpickler(io.BytesIO(call))
    loaded = unpickler.load()
    vars(module).update(unpickler.load())  # so that torch.save and pickle find the user's classes
    return loaded


def call_in_group(call: Callable[[], object], backend: str, gpu: bool) -> object:
    import torch
    import torch.distributed as dist

    if gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(backend)
    # A rank that returned at once would break the connections that its peers are still making.
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(*address, timeout=datetime.timedelta(minutes=30))
    store.set(f"torch-data/joined/{dist.get_rank()}", "")
    store.wait([f"torch-data/joined/{rank}" for rank in range(dist.get_world_size())])
    return call()


def leave_group() -> None:
    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group()


def send_definitions_by_value() -> None:
    """Let multiprocessing carry a notebook's classes and functions, which no child can import."""

    def reducer_override(self: Any, obj: object) -> Any:
        if not hasattr(self, "by_value"):  # one for each message, whose functions share globals
            self.by_value = cloudpickle.Pickler(io.BytesIO())
        if type(obj) in self.dispatch_table:
            return NotImplemented
        if reduce := self.by_value.dispatch_table.get(type(obj)):
            return reduce(obj)
        return self.by_value.reducer_override(obj)

    ForkingPickler.reducer_override = reducer_override  # type: ignore[method-assign]


class ResultPickler(cloudpickle.Pickler):
    """Refers to the caller's own definitions by name: a copy would overwrite their methods."""

    def reducer_override(self, obj: object) -> object:
        if isinstance(obj, type) and vars(sys.modules["__main__"]).get(obj.__qualname__) is obj:
            return NotImplemented
        return super().reducer_override(obj)


def describe(error: BaseException, stage: str, origins: dict[str, str]) -> dict[str, object]:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    for copy, origin in origins.items():
        text = text.replace(copy + os.sep, origin + os.sep)
    message = str(error).strip().partition("\n")[0]
    return {
        "stage": stage,
        "error": f"{type(error).__name__}: {message}" if message else type(error).__name__,
        "traceback": text,
        "secondary": lost_a_peer(error),
    }


def lost_a_peer(error: BaseException) -> bool:
    """Tell whether ``error`` began as what a rank sees when another one goes away."""
    seen = {id(error)}
    while (earlier := error.__cause__ or error.__context__) and id(earlier) not in seen:
        seen.add(id(error := earlier))
    torch_errors = getattr(sys.modules.get("torch.distributed"), "DistError", ())
    return isinstance(error, torch_errors) or (
        isinstance(error, RuntimeError) and bool(LOST_PEER.search(str(error)))
    )


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
elif __name__ == "__mp_main__":  # a spawned loader worker, whose batches travel the other way
    send_definitions_by_value()
