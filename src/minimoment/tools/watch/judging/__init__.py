"""Turns each `Reading` into findings, on rank 0 and while the run goes on.

Read in this order:

    judge.py    applies the rules to a reading, logs new findings, and writes the records
    history.py  finds a resumed run's earlier steps, for the count and the rules of losses/
    rules.py    the rules about gradients and weights, one class each
    spikes.py   the history of norms behind the rule gradient-spike
    audit.py    at a check, compares the optimizer's gradients with those of the backward passes
"""
