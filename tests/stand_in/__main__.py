"""python -m tests.stand_in (SCRIPT | -m MODULE) [ARGUMENT ...]"""

import runpy
import sys

from tests.stand_in import installed

if len(sys.argv) < 2 or sys.argv[1:] == ["-m"]:
    sys.exit(f"usage: {__doc__}")

with installed():
    if sys.argv[1] == "-m":
        sys.argv = sys.argv[2:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = sys.argv[1:]
        runpy.run_path(sys.argv[0], run_name="__main__")
