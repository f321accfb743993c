"""Runs first in each process that the tests start, since `conftest.py` puts it on the path.

Importing a framework or tracing a model makes millions of objects. With Python's defaults, a short
process spends over a third of its time walking them to look for cycles.
"""

import atexit
import gc
import sys

gc.set_threshold(100_000, 20, 20)


@atexit.register
def skip_the_last_collections():
    if "triton" in sys.modules:  # it would report its own types as leaked
        gc.unfreeze()
    else:
        gc.freeze()
