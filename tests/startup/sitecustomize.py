"""Python runs this at the start of each process that a test starts, since conftest.py puts the folder on its path.

Importing and unloading torch would otherwise spend a second in garbage collections that find nothing.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
