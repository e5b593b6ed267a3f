"""What each of two gloo ranks runs. The first failure on either rank ends both."""

from tests.paddle import fleet_stand_ins

fleet_stand_ins.become_rank()

# ruff: noqa: E402

import functools

import numpy as np
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import mix_precision_utils as mixed

from minimoment.core.errors import InputError
from minimoment.paddle.adapter import PaddleAdapter
from tests.paddle import kit
from tests.paddle.kit import assert_same, llama, mp, nn, paddle


def start(sharding=2, mp_degree=1):
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": mp_degree, "sharding_degree": sharding}
    strategy.hybrid_configs["sharding_configs"].use_reduce_avg = False
    fleet.base.topology._HYBRID_PARALLEL_GROUP = None  # or fleet would keep its first topology
    fleet.init(is_collective=True, strategy=strategy)


def shard(optimizer, split, fusion=False):
    config = fleet.fleet._user_defined_strategy.hybrid_configs["sharding_configs"]
    config.split_param, config.tensor_fusion = split, fusion
    return fleet.distributed_optimizer(optimizer)


def train(model, optimizer, steps, sharded=True, wrapper=None):
    """The ranks' gradients differ, and their mean is exactly that of the one process."""

    def forward(step):
        share = (1.5, 0.5)[dist.get_rank()] if sharded else 1.0
        found, loss = kit.gradients(model, step), 0
        for name, parameter in model.named_parameters():
            gradient = paddle.to_tensor(np.round(found[name] * 4).clip(-80, 80) / 4 * share)
            loss += (parameter.astype("float32") * gradient).sum()
        return loss

    model.forward = forward
    for step in steps:
        (wrapper or model)(step).backward()
        optimizer.step()
        optimizer.clear_grad()
    return kit.weights(model)


def build(cls, dtype="float32", clip=None, main_grad=False, **options):
    """`split_param` needs `main_grad`: a plain gradient leaves its buffer when it is cleared."""
    model = llama(dtype, fused=True)
    clip = clip and nn.ClipGradByGlobalNorm(clip)
    optimizer = cls(0.01, epsilon=1e-3, parameters=model, grad_clip=clip, **options)
    if main_grad or dtype != "float32":
        mixed.MixPrecisionLayer(model, "bfloat16")
        optimizer = mixed.MixPrecisionOptimizer(optimizer)
    return model, optimizer


def matches_one_process(split):
    for cls in kit.CLASSES:
        for clip in (None, 1.0):
            expected = train(*build(cls, clip=clip, moments="fp32"), range(4), sharded=False)
            model, optimizer = build(cls, clip=clip, main_grad=split, moments="fp32")
            assert_same(train(model, shard(optimizer, split), range(4)), expected, 1e-6)
            records = [t.tolist() for k, t in optimizer.state_dict().items() if "beta1" in k]
            held = sum(stop - start for *_, start, stop in records)
            assert 0.3 < held / sum(p.size for p in model.parameters()) < 0.7
            cut = [
                k for k, t in optimizer.state_dict().items() if "w_0_moment1" in k and t.ndim < 2
            ]
            assert not split or any("linear" in key for key in cut)


def draws_the_same_bits_and_resumes(split, **options):
    options |= {"dtype": "bfloat16", "multi_precision": True}
    whole_model, whole = build(mp.AdamMini, **options)
    train(whole_model, whole, range(2), sharded=False)
    model, optimizer = build(mp.AdamMini, **options)
    optimizer = shard(optimizer, split)
    train(model, optimizer, range(2))
    resumed = []
    for source, saved in ((model, optimizer), (whole_model, whole)):
        other, second = build(mp.AdamMini, **options)
        other.set_state_dict(source.state_dict())
        second = shard(second, split)
        second.set_state_dict(saved.state_dict())
        resumed.append(train(other, second, range(2, 4)))
    unbroken = train(model, optimizer, range(2, 4))
    assert_same(resumed[0], unbroken)
    expected = train(whole_model, whole, range(2, 4), sharded=False)
    for found in (unbroken, resumed[1]):
        flips = np.concatenate([(found[name] != expected[name]).ravel() for name in expected])
        assert flips.mean() < 0.002


def a_slice_does_not_load_in_one_process():
    model, optimizer = build(mp.AdamMini, main_grad=True)
    train(model, shard(optimizer, split=True), [0])
    other, alone = build(mp.AdamMini)
    alone.set_state_dict(optimizer.state_dict())
    with pytest.raises(InputError, match="sharding that saved it"):
        train(other, alone, [1], sharded=False)


def stage_2_matches_one_process():
    narrow = {"dtype": "bfloat16", "multi_precision": True}
    for options, tolerance in (({"clip": 1.0, "moments": "fp32"}, 1e-6), (narrow, 0)):
        expected = train(*build(mp.AdamMini, **options), range(4), sharded=False)
        model, inner = build(mp.AdamMini, **options)
        wrapper, optimizer = fleet_stand_ins.stage_2(model, inner)
        train(model, optimizer, range(2), wrapper=wrapper)
        optimizer.set_state_dict(optimizer.state_dict())
        assert_same(train(model, optimizer, range(2, 4), wrapper=wrapper), expected, tolerance)
        assert 0 < sum("moment1" in key for key in inner.state_dict()) < len(expected)


def offload_is_refused():
    with pytest.raises(InputError, match="sharding with offload"):
        fleet_stand_ins.stage_2(llama("float16"), mp.AdamW(parameters=llama()), offload=True)


def stage_3_is_refused():
    stage3 = fleet.meta_parallel.sharding.group_sharded_stage3
    for dtype in ("float32", "bfloat16"):
        model, optimizer = build(mp.AdamMini, dtype)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(stage3.core, "get_all_custom_device_type", lambda: ["cpu"])
            with pytest.raises(InputError, match="sharding stage 3"):
                stage3.GroupShardedStage3(model, optimizer, device="cpu")


def tensor_fusion_is_refused():
    model, optimizer = build(mp.AdamMini)
    optimizer._parameter_list = [paddle.create_parameter([5], "float32", "fused")]
    with pytest.raises(InputError, match="tensor_fusion"):
        train(model, optimizer, [0], sharded=False)


def auto_parallel_is_refused():
    layer = nn.Linear(4, 4)
    layer.weight = dist.shard_tensor(layer.weight, dist.ProcessMesh([0, 1]), [dist.Shard(1)])
    with pytest.raises(InputError, match="auto parallel"):
        mp.AdamMini(parameters=layer)


def tensor_parallelism_is_refused():
    start(sharding=1, mp_degree=2)
    layer = fleet.meta_parallel.ColumnParallelLinear(4, 4)
    with pytest.raises(InputError, match="tensor parallelism, which has split weight"):
        mp.AdamMini(parameters=layer)


def a_missing_collective_is_noticed():
    """The comparison with one process must fail if slices keep their sums to themselves."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PaddleAdapter, "all_reduce", lambda *_: None)
        with pytest.raises(AssertionError):
            matches_one_process(True)


def main():
    start()
    fleet_stand_ins.allow_split_param()
    cases = {}
    for case in (matches_one_process, draws_the_same_bits_and_resumes):
        cases[f"{case.__name__}, whole"] = lambda case=case: case(False)
        cases[f"{case.__name__}, slices"] = lambda case=case: case(True)
    for split, label in ((False, "whole"), (True, "slices")):
        cases[f"no momentum and 20 bits, {label}"] = functools.partial(
            draws_the_same_bits_and_resumes, split, momentum=False, master_bits=20
        )
    cases["stage 2"] = stage_2_matches_one_process
    cases |= {name: case for name, case in globals().items() if name.endswith("_refused")}
    cases = {"a_slice_does_not_load_in_one_process": a_slice_does_not_load_in_one_process, **cases}
    cases = {"a missing collective is noticed": a_missing_collective_is_noticed, **cases}
    for name, case in cases.items():
        case()
        dist.barrier()  # so that rank 0 speaks for both
        print(f"PASSED {name}.", flush=True)
    dist.barrier()


if __name__ == "__main__":
    main()
