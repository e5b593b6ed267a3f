"""Stage 5: decides each setting from the flags, the files and the framework's defaults.

Read `decide.py` first: it calls the other modules in order. They all fill in one `Resolution`,
which `resolution.py` defines. Last, `unmodelled.py` lists the input that no setting accounts for.
"""
