"""Running the code on a page of the manual."""

import contextlib
import multiprocessing
import os
import re
import sys
import textwrap
import types

from distributed import Client

_BLOCK = re.compile(r"^ *```python\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def python_of(page):
    """Return the page's Python blocks as one script, each line with its number on the page."""
    text, script = page.read_text(), ""
    for block in _BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n"))
        script += textwrap.dedent(block[1])
    return script


def run_page(page, directory, scheduler):
    """Run the page as the main script of this process, which is a child made for that."""
    os.chdir(directory)
    multiprocessing.set_start_method(None, force=True)  # the platform's, as in a user's script
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    with Client(scheduler) if scheduler else contextlib.nullcontext():
        exec(compile(python_of(page), page, "exec"), vars(main))
