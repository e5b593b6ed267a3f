"""Fleet's sharding on gloo ranks, with stand-ins for what it takes from a GPU."""

import os
import socket
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

from tests.ranks import launch


def launch_paddle(world, *arguments, **options):
    """Start ranks as `paddle.distributed.launch` would, all on 127.0.0.1."""
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(world)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        endpoints = ",".join(f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes)
    environment = {"PADDLE_TRAINER_ENDPOINTS": endpoints, "PADDLE_DISTRI_BACKEND": "gloo"}
    return launch(world, *arguments, environment=environment, **options)


def become_rank():
    """Call this on a rank before Paddle is imported."""
    rank = int(os.environ["RANK"])
    os.environ.update(
        PADDLE_TRAINER_ID=str(rank),
        PADDLE_RANK_IN_NODE=str(rank),
        PADDLE_TRAINERS_NUM=os.environ["WORLD_SIZE"],
        PADDLE_CURRENT_ENDPOINT=os.environ["PADDLE_TRAINER_ENDPOINTS"].split(",")[rank],
    )


def allow_split_param():
    """`split_param` checks for a GPU, and uses two collectives that Paddle's gloo lacks."""
    import paddle
    import paddle.distributed as dist
    from paddle.distributed.fleet.utils import tensor_fusion_helper as helper

    def reduce_scatter(part, whole, op, group, sync_op):
        dist.all_reduce(whole, op, group)  # the part is a view of the whole
        return SimpleNamespace(wait=lambda: None)

    def sync_params(buffer, sync=True, param2task=None):
        group, parts = buffer._comm_group, []
        whole = buffer.param_storage.astype("float32")
        dist.all_gather(parts, whole.chunk(group.nranks)[group.rank].clone(), group)
        paddle.assign(paddle.concat(parts).astype(buffer.param_storage.dtype), buffer.param_storage)

    helper.get_current_device_type = lambda: "gpu"
    dist.reduce_scatter = reduce_scatter
    helper.FusedCommBuffer.sync_params = sync_params


def allow_flex_checkpoints():
    """Their loader moves every tensor on the host to a GPU before it fills it."""
    import paddle

    paddle.Tensor.cuda = lambda tensor, *_: tensor


def pretend_gpu():
    """Stage 2 checks for a GPU, reads its number and moves its buffers there."""
    import paddle
    from paddle.distributed.fleet.meta_parallel.sharding import (
        group_sharded_optimizer_stage2 as stage,
    )
    from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_storage as storage

    core = SimpleNamespace(**{**vars(paddle.base.core), "is_compiled_with_cuda": lambda: True})
    stack = ExitStack()
    stack.enter_context(mock.patch.object(stage, "core", core))
    stack.enter_context(mock.patch.object(paddle, "get_device", return_value="cpu:0"))
    stack.enter_context(mock.patch.object(storage, "cvt_to_device", lambda tensor, *_: tensor))
    stack.enter_context(mock.patch.object(paddle.Tensor, "cpu", lambda tensor: tensor.clone()))
    return stack


def stage_2(model, optimizer, **options):
    """The model and the optimizer, wrapped for sharding stage 2."""
    from paddle.distributed.sharding import group_sharded as wrappers

    with pretend_gpu():
        optimizer = wrappers.GroupShardedOptimizerStage2(
            model.parameters(), optimizer, device="cpu", **options
        )
        return wrappers.GroupShardedStage2(model, optimizer, device="cpu"), optimizer
