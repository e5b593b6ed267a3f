"""Watching a live run, and reporting on it afterwards. A step passes along one line:

    handle.py     learns when a backward pass or a step begins and ends
    measuring/    sums up the step on the device, and over the ranks, into a `Reading`
    judging/      applies the rules to each reading, on the first rank
    records.py    writes readings and findings to a folder, and reads them back
    reporting/    explains a folder, compares two, and draws them

Only the first two import torch. `request.py` and `discovery.py` serve `minimoment run --watch`.
"""
