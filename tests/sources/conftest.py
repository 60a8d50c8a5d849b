import os

# pydata sparse would spend most of these tests' time compiling, in every process.
os.environ.setdefault("NUMBA_DISABLE_JIT", "1")
