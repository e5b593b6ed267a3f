"""`minimoment.watch` measures a live run, and `minimoment report` explains its records afterwards.

Read in this order:

    handle.py       the hooks, in the order in which a watched step calls them
    states.py       the states of a watch, and the events that change them
    session.py      what is measured at each of those hooks, and how a step is ended
    measuring/      reduces a step's tensors to a few numbers, on the device and over the ranks
    readings.py     those numbers on the host: one `Reading` for each step
    judging/        applies the rules to each reading, on rank 0
    records.py      appends the readings and findings to a file
    reporting/      reads the files back, explains the findings, compares two runs, and plots

The last four do not import torch. The remaining files are helpers:

    patching.py                 wraps functions that offer no hook, such as `backward()`
    run_settings.py             collects the settings for the first line of the records
    norm_codec.py               writes all gradient norms of a step as one short string
    request.py, discovery.py    start a watch in an unchanged script, for `minimoment run --watch`

A *check* is every `every`-th step. It takes the dearer measurements too, and waits for the device.
A *row* is a trained parameter's index in every array of measurements.
"""
