"""The rules about the loss. They read only `StepRecord`s, and do not import torch.

The live run applies them to log at once. `minimoment report` applies them again to the records,
when the later steps have told a spike from a divergence. Read in this order:

    rules.py        takes the steps one by one, and gives the findings so far
    finder.py       finds where the loss rises above its level and its noise
    baseline.py     says how far above its level a loss lies
    rise.py         tells a spike from a lasting rise, and a fault from a change of the data
    blame.py        says why it rose: the batch, the rate, the data or a resume
    non_finite.py   says why it is NaN or inf
    resumes.py      says what a resumed run did not get back
    trouble.py      the type of their results
"""
