"""Stand-ins for what the FSDP2 of torch 2.6 finds only on a GPU."""

import torch
import torch.distributed as dist


def let_fsdp2_run_on_a_cpu():
    torch.cpu.Stream.record_event = lambda stream: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda stream, event: None
    torch.cuda.current_stream = torch.cpu.current_stream
    # On a GPU, this copy leaves autograd's version counts alone.
    split = torch.split_with_sizes_copy
    torch.split_with_sizes_copy = lambda *a, out, **k: split(*a, out=[t.data for t in out], **k)
    dist.reduce_scatter_tensor = _averaging(dist.reduce_scatter_tensor)
    dist.all_reduce = _averaging(dist.all_reduce)


def _averaging(collective):
    """Asked for a mean, gloo gives the sum or fails."""

    def call(*tensors, **options):
        if options.get("op") != dist.ReduceOp.AVG:
            return collective(*tensors, **options)
        collective(*tensors, **{**options, "op": dist.ReduceOp.SUM})
        (tensors[0] if tensors else options["output"]).div_(dist.get_world_size(options["group"]))

    return call
