"""`minimoment.watch` measures a live run, and `minimoment report` explains its records afterwards.

Read in this order:

    handle.py       the hooks, in the order in which a watched step calls them
    states.py       the states of a watch, and the events that change them
    session.py      what is measured at each of those hooks, and how a step is ended
    measuring/      reduces a step's tensors to a few numbers, on the device and over the ranks
    readings.py     those numbers on the host: one `Reading` for each step
    judging/        applies the rules to each reading, on rank 0
    losses/         the rules about the loss, which read a step's line: step_record.py
    records.py      appends those lines and the findings to a file
    reader.py       reads the files back, into the starts and the runs of runs.py
    reporting/      tells the findings as stories, compares two runs, and plots

From readings.py on, none imports torch. The remaining files are helpers:

    saves.py                    notices the checkpoints that a run saves
    run_settings.py             collects the settings for the first line of the records
    norm_codec.py, layers.py    write the gradient norms of a step as two short strings
    request.py, discovery.py    start a watch in an unchanged script, for `minimoment run --watch`

A *check* is every `every`-th step. It takes the dearer measurements too, and waits for the device.
A *row* is a trained parameter's index in every array of measurements.
"""
