"""One rank: `rank.py SCRIPT ARGS` or `rank.py -m MODULE ARGS`, without Python's teardown.

A gloo thread that still holds its last tensors when the interpreter ends aborts the process.
"""

import atexit
import os
import runpy
import sys

if __name__ == "__main__":
    try:
        if sys.argv[1] == "-m":
            sys.argv, sys.path[0] = sys.argv[2:], os.getcwd()
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv, sys.path[0] = sys.argv[1:], os.path.dirname(sys.argv[1])
            runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
