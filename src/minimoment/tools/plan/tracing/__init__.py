"""Records what one micro-batch allocates, by running the model's own code on fake tensors.

A fake tensor has a shape and a dtype but no data. Start at `trace.trace_pass`, which uses:

1. `meta_model`, which builds the model without weights and with only a few of its layers.
   `tensor_parallel` shrinks it to one rank's part, and `trainable` freezes weights and adds LoRA.
2. `micro_batch`, which runs the forward passes of the objective, and then the backward pass.
   `losses` and `gpu_ops` stand in for loss functions and GPU kernels that cannot run here.
   `layerwise` puts that mode's checkpoints, cuts and chunks on the model.
3. `recorder`, which watches that run and logs each allocation and release as an `Event`.
"""
