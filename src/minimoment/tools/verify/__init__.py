"""`minimoment verify`: trains a tiny model under a DeepSpeed config, and compares with one process.

Read in this order. The command's own process runs the first three, and imports no framework:

    job.py          `VerifyJob`, which tells the ranks what to run
    prepare.py      turns the user's set-up into a job
    launch.py       starts the ranks as child processes, and waits for their report

Each rank then runs:

    rank.py         the child process's entry point
    measure.py      trains a few steps with the probe, and then a few with the real optimizer
    model.py        the tiny model and its data
    probe.py        the probe, an optimizer that reveals its gradients; and the real optimizers
    engine.py       every call into DeepSpeed

And rank 0 alone:

    reference.py    computes the expected gradients and updates, without DeepSpeed
    judge.py        compares the observed steps with those
    diagnosis.py    finds the cause of a wrong gradient
"""
