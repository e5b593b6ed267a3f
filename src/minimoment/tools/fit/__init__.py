"""`minimoment run --fit`: turns on the least that makes a run fit, when it is about to train.

`choice` plans the ways in order, for the memory that `hardware` finds. `hf` and `lightning` put
the choice into effect in their framework's trainer, and `adamw` gives it an optimizer of ours.
"""
