"""Reduces the tensors of a step to a `Reading`, without copying one or waiting for the device.

Read in this order:

    watched_model.py    finds each parameter's gradient and shard, under any engine
    hooks.py            calls back with each gradient as autograd produces it
    batches.py          describes each micro-batch, and keeps the likeliest culprits
    trainer_batches.py  follows the Trainer's micro-batches and their rows of the data set
    passes.py           tells the passes that train the model from those of a GAN or an attack
    backward_steps.py   tells when `step_in_backward()` has taken a step
    optimizer_state.py  reads the count of steps, and whether rounding is compensated
    meter.py            collects one step's measurements on this rank's device
    reductions.py       the norms, projections, checksums and samples that the meter takes
    buffers.py          the two flat tensors that the meter fills, and how they become a `Reading`
    ranks.py            combines the buffers over the ranks, and copies them to the host
"""
