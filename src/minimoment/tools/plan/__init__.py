"""The memory planner behind `minimoment plan` and `minimoment diff`.

It predicts how much GPU memory a training run needs, with no GPU and no weights. The command is
`cli/plan.py`. It calls `job.build_job` for phase 1, and `planner.make_plan` for phases 2 to 5.
Phase 6 runs when `MemoryPlan.overhead` is first read.

1. `job` holds the input: the run's settings with every default filled in, as a `TrainingJob`.
2. `validation` rejects a job that could not run, or that the planner cannot count.
3. `tracing` runs one forward and backward pass on fake tensors and records each allocation.
4. `engines` replays that trace as DDP, ZeRO or FSDP would run it, among the weights, gradients and
   communication buffers. It writes every allocation to a `timeline`, which keeps the peak. The
   optimizer's sizes come from `optimizer_memory`, `muon_memory` and `kernel_scratch`.
5. `bus` counts the copies of our offload. `notes` says which assumptions the plan makes, and
   which parts of the run it leaves out.
6. `overhead` adds the GPU memory that is not tensors, such as the fragmentation that `allocator`
   computes. The peak plus the overhead is what the run needs. It has the host's allowances too.

The other modules build on finished plans:

- `changes` searches for flags that make a job fit. It plans the job again with the `candidates`.
- `difference` attributes the difference between two plans to settings, and `saved` reads a plan
  back from JSON. Both serve `minimoment diff`.
- `from_trainer` reads a job from a live Trainer, and traces its own step in the place of phase 3.
- `live` and `callback` measure a real training step, in the same categories as a plan.
"""
