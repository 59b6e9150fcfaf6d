"""Starts the mutex.py beside it. Python caches the bytecode of a module, and never of a script."""

import os
import sys

if __name__ == "__main__":
    # First whatever PYTHONPATH and PYTHONSAFEPATH say, so that no other mutex.py is found.
    sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
    # Container images often turn the cache off.
    setting, sys.dont_write_bytecode = sys.dont_write_bytecode, False
    import mutex

    sys.dont_write_bytecode = setting
    mutex.main()
