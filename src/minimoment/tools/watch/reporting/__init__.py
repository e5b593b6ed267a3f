"""Turns a folder of records into the report. cli/report.py calls these files, in this order:

reader.py        reads the records, and skips what is damaged
divergence.py    for two runs: the step at which they diverge, and the settings that differ
causes.py        adds to each finding what `doctor` knows of the recorded config
summary.py       counts the steps and the checks
plot.py          draws the loss, the checks and the gradient norms
"""
