"""Turns recorded runs into the report. cli/report.py calls these files, in this order:

divergence.py    for two runs: the step at which they diverge, and the settings that differ
story.py         joins the findings that have one cause, and names the checkpoint to go back to
causes.py        adds to a finding what `doctor` knows of the recorded config
summary.py       counts the steps and the checks, and gives the loss's lowest and highest points
plot.py          draws the loss, the rate, the gradients' norm and the checks
heatmap.py       draws the gradient norms by layer
"""
