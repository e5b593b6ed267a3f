"""One rank of verl's FSDP engine on a CPU: `verl_rank.py MODEL STRATEGY FOLDER`."""

import sys
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.fsdp import _init_utils
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform


class OnACpu(PlatformCUDA):
    """verl has no platform for a CPU, but takes one as a plugin."""

    device_name = "cpu"
    device_module = SimpleNamespace(
        **vars(torch.cpu),
        empty_cache=lambda: None,
        get_rng_state=torch.get_rng_state,
        set_rng_state=torch.set_rng_state,
        memory_allocated=lambda: 0,
        memory_reserved=lambda: 0,
        mem_get_info=lambda: (0, 0),
    )

    def current_device(self):
        return torch.device("cpu")


def engine_for(model, strategy):
    from verl.trainer.config import CheckpointConfig
    from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig
    from verl.workers.engine.fsdp import transformer_impl

    # verl takes weights on the CPU for offloaded ones, and would move them before it saves.
    transformer_impl.load_fsdp_model_to_gpu = lambda model: None
    engine = transformer_impl.FSDPEngineWithLMHead(
        HFModelConfig(
            path=model, override_config={"attn_implementation": "sdpa"}, use_remove_padding=False
        ),
        FSDPEngineConfig(strategy=strategy, use_torch_compile=False, optimizer_offload=True),
        FSDPOptimizerConfig(
            optimizer_impl="minimoment",
            optimizer="AdamFactored",
            override_optimizer_config={"moments": "fp8"},
            lr=0.005,
            total_training_steps=6,
        ),
        CheckpointConfig(),
    )
    engine.initialize()
    return engine


def train(engine, steps=3):
    tokens = torch.arange(32).view(2, 16) + dist.get_rank()
    for _ in range(steps):
        with engine.train_mode():
            loss = engine.module(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            engine.optimizer_step()
        yield loss.item()


def move_the_state(optimizer, *_):
    """Offloading from a GPU puts a new tensor in the place of each, and frees the old one."""
    for state in optimizer.state.values():
        state.update({k: v.clone() for k, v in state.items() if isinstance(v, torch.Tensor)})


def main(model, strategy, folder):
    import minimoment as mm

    dist.init_process_group("gloo")
    build = partial(engine_for, model, strategy)
    engine = build()
    assert type(engine.optimizer) is mm.AdamFactored
    first = list(train(engine))
    engine.save_checkpoint(folder)
    second = list(train(engine))
    assert second[-1] < first[0] - 0.5
    described = engine.optimizer.describe()
    assert {row.rule for row in described if len(row.shape) == 2} == {"row and column"}

    resumed = build()
    resumed.load_checkpoint(folder, del_local_after_load=False)
    resumed.optimizer.register_step_post_hook(move_the_state)
    assert list(train(resumed)) == second
    print("resumed exactly")


if __name__ == "__main__":
    set_platform(OnACpu())
    # FSDP1 assumes that it broadcasts weights with NCCL, which cannot send from a CPU.
    _init_utils._check_module_states_for_sync_module_states = lambda states: None
    main(*sys.argv[1:])
