"""What a process holds, and children in which a test may change limits and global settings."""

import multiprocessing
import os
import resource
import threading

import psutil

from tests.support import kill_tree, wait_until


def descriptors():
    return psutil.Process().num_fds()


def limit_descriptors(count=1024):
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, count))


def bytes_in_memory_files():
    """Return the memory that the package's anonymous files take, whether mapped or not."""
    files = {}
    for entry in os.scandir("/proc/self/fd"):
        try:
            if "torch-data" in os.readlink(entry.path):
                status = os.stat(entry.path)
                files[status.st_ino] = 512 * status.st_blocks
        except FileNotFoundError:  # closed meanwhile
            pass
    return sum(files.values())


def wait_for_fetches():
    """Return when all that was asked for has come, which is when the fetching threads end."""
    names = {"torch-data-fetch", "torch-data-prefetch"}
    wait_until(lambda: not names & {thread.name for thread in threading.enumerate()})


def run_processes(method, function, *arguments):
    """Call ``function`` in one child for each tuple of ``arguments``. All must return."""
    context = multiprocessing.get_context(method)
    children = [context.Process(target=function, args=own) for own in arguments or [()]]
    for child in children:
        child.start()
    try:
        wait_until(lambda: {child.exitcode for child in children} - {0} != {None}, 150)
        assert [child.exitcode for child in children] == [0] * len(children), "see stderr"
    finally:
        for child in children:
            if child.is_alive():
                child.wait = child.join
                kill_tree(child)


def in_a_fork(function):
    run_processes("fork", function)
