"""Workarounds for the libraries that call a torch optimizer, one file for each.

    accelerate.py   Accelerate's optimizer wrapper, and its replacement of optimizers under offload
    autograd.py     how `step_in_backward()` finds the end of a backward pass
    scalers.py      `GradScaler`, and Lightning's use of it
    trainers.py     a Trainer that was given an optimizer which the user built

The files do not depend on each other. Each reads the call stack through `core/introspection.py`,
which lists the effect of every such use. Two of them change a step: under Lightning the gradients
are unscaled before the step and not in it, and under reentrant activation checkpointing the end of
an inner backward pass is ignored. The others only refuse, warn, or serve `watch`.
"""
