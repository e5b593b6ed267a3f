"""`minimoment.layerwise`: exact accumulation and clipping, with one block's gradients alive.

A *window* is the micro-batches between two calls of `optimizer.step()`. Start at `handle.py`, which
turns the mode on. The other files follow a window in order:

    In a forward pass    blocks.py         finds the model's repeated layers
                         recompute.py      checkpoints each block
                         host.py           moves the checkpointed inputs off the GPU
                         tape.py           cuts autograd's graph after each block
    At long lengths      chunks.py         runs in chunks of tokens what tokenwise.py finds
                         logits.py         makes the head return a tensor of lazy_tensor.py, which
                                           follows the operators of lazy_ops.py
                         loss.py           takes that tensor's cross-entropy in chunks
    In loss.backward()   tape.py           keeps the gradient that arrives at the top cut
                         placeholders.py   stands in for each `.grad`, and refuses to be read
    In optimizer.step()  schedule.py       orders the rest of the window's backward passes by block
                         step.py           runs them, and updates each block when it is complete
                         buckets.py        which parameters are updated together
                         ranks.py          sums a bucket's gradients under DDP or FSDP2
                         clipping.py       the global norm, exact or predicted
    With offload=True    offloading.py     sets it up, and is what the files above call
                         offload.py        keeps the blocks on the host, and the rest on the GPU
                         visits.py         copies each block there, one block ahead of its use
                         host_steps.py     sends gradients to the host, and steps there in a thread
                         needs.py          refuses a run that cannot fit, by free_memory.py
    For every copy       bus.py            runs it on a stream of its own
                         pinned.py         host memory that the GPU reads and writes directly

`errors.py` has the refusals, and `patching.py` changes the model in a way that can be undone.
"""
