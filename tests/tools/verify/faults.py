"""Faults to put into real DeepSpeed ranks. Each returns a patch."""

from unittest.mock import patch

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero import stage_1_and_2
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Stage2


def _around(owner, name, function):
    original = getattr(owner, name)
    return patch.object(owner, name, lambda *args, **kwargs: function(original, *args, **kwargs))


def _skip(owner, name):
    return patch.object(owner, name, lambda *args, **kwargs: None)


def _before_reduction(change):
    def average(original, self, tensor, *args, **kwargs):
        change(tensor)
        return original(self, tensor, *args, **kwargs)

    return _around(Stage2, "average_tensor", average)


def ranks_summed():
    return _before_reduction(lambda bucket: bucket.mul_(torch.distributed.get_world_size()))


def never_reduced():
    return _skip(Stage2, "average_tensor")


def bucket_overwritten():
    return _before_reduction(lambda bucket: bucket.copy_(bucket.roll(7)))


def bucket_not_finite():
    return _before_reduction(lambda bucket: bucket[:1].fill_(torch.nan))


def last_micro_batch_only():
    def partition(original, self, parameters, gradients):
        # A first gradient overwrites, and others add.
        self._offload_boundary_param_ids -= {parameter.ds_id for parameter in parameters}
        return original(self, parameters, gradients)

    return _around(Stage3, "partition_grads", partition)


def divided_twice():
    original = DeepSpeedEngine.backward

    def backward(self, loss, scale_wrt_gas=True):
        return original(self, loss, scale_wrt_gas=True)

    return patch.object(DeepSpeedEngine, "backward", backward)


def never_zeroed():
    return _skip(DeepSpeedEngine, "zero_grad")


def never_clipped():
    return _skip(Stage3, "unscale_and_clip_grads")


def clipped_by_own_norm():
    def clip(original, self, gradients, norm):
        return original(self, gradients, gradients[0].norm())

    return _around(Stage2, "unscale_and_clip_grads", clip)


def stepped_twice():
    def step(original, *args, **kwargs):
        original(*args, **kwargs)
        original(*args, **kwargs)

    return _around(Stage2, "_optimizer_step", step)


def never_stepped():
    return _skip(Stage2, "_optimizer_step")


def never_gathered():
    return _skip(stage_1_and_2, "all_gather_dp_groups")


def loss_never_scaled():
    return patch.object(Stage2, "scale_if_loss", lambda self, loss: loss)
