"""Turns each `Reading` into findings, on rank 0 and while the run goes on.

Read in this order:

    judge.py    applies the rules to a reading, logs new findings, and writes the records
    rules.py    the rules, one class each
    audit.py    at a check, compares the optimizer's gradients with those of the backward passes
"""
