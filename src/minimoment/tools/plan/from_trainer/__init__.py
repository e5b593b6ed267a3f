"""Plans a run from the Trainer that a script has built. `run --dry-run` and `run --fit` share it.

Start at `run.LiveRun`, which gives the planner a set-up and a way to trace:

1. `hf` and `lightning` each turn their framework's trainer into a `subject.Subject`. `hf_engines`
   reads DeepSpeed's and FSDP's settings, `weights` those of the model, and `optimizers` those of
   an optimizer. `marks` has what a dry run has noted in the place of the real thing.
2. `batches` finds the longest batch.
3. `tracer` runs the script's own training step on it, with fake weights. `shortening` leaves
   the model a few of its layers, `operators` lets real and fake tensors meet, `kernels` stands in
   for what needs a GPU or other ranks, and `sandbox` puts back whatever the step has changed.
"""
