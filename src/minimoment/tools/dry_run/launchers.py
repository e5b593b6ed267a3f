"""Makes `torchrun`, `accelerate launch` and `deepspeed` start one process, as rank 0 of them all.

That process has a group of the true size, whose collectives reach no one.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

from minimoment.tools.dry_run import gpu, supervisor
from minimoment.tools.dry_run.packages import Inert
from minimoment.trainers.patching import require_attribute, wrap

Original = Callable[..., Any]


def _run_first_rank(command: Sequence[str], *, nodes: int, per_node: int) -> NoReturn:
    ranks = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": nodes * per_node}
    ranks |= {"LOCAL_WORLD_SIZE": per_node, "MASTER_PORT": 29500}
    variables = {name: str(value) for name, value in ranks.items()} | {"MASTER_ADDR": "127.0.0.1"}
    sys.exit(subprocess.call(command, env={**os.environ, **variables}))


def patch_torchrun(module: ModuleType) -> None:
    """`accelerate launch` goes through this too.

    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/launcher/api.py#L241
    """

    def launch(
        _: Original, config: Any, program: str, arguments: list[str], *__: Any, **___: Any
    ) -> None:
        command = [program, *(each.replace("${local_rank}", "0") for each in arguments)]
        _run_first_rank(command, nodes=config.max_nodes, per_node=config.nproc_per_node)

    wrap(module, "launch_agent", launch)


def patch_deepspeed(runner: ModuleType) -> None:
    """Count the ranks as its `main` does, which would then log in to each host.

    https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/launcher/runner.py#L439
    """

    def launch(_: Original, words: Any = None) -> None:
        args = runner.parse_args(words)
        hosts = require_attribute(runner, "fetch_hostfile")(args.hostfile)
        hosts = hosts or {"localhost": gpu.visible_gpus()}
        if args.include:
            parts = [each.partition(":") for each in args.include.split("@")]
            counts = [ids.count(",") + 1 if ids else hosts.get(host, 1) for host, _, ids in parts]
        else:
            counts = list(
                map(len, runner.parse_inclusion_exclusion(hosts, "", args.exclude).values())
            )
        command = [] if args.no_python else [sys.executable, "-u", *(["-m"] if args.module else [])]
        command += [args.user_script, *([] if args.no_local_rank else ["--local_rank=0"])]
        _run_first_rank(
            [*command, *args.user_args],
            nodes=args.num_nodes if args.num_nodes > 0 else len(counts),
            per_node=args.num_gpus if args.num_gpus > 0 else counts[0],
        )

    wrap(runner, "main", launch)


def patch_process_group(torch: ModuleType) -> None:
    """torch's fake back end completes each collective at once.

    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/testing/_internal/distributed/fake_pg.py
    """
    distributed = torch.distributed

    def init(original: Original, *_: Any, world_size: int = -1, **__: Any) -> None:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        from minimoment.tools.plan.from_trainer.kernels import COLLECTIVES

        size = world_size if world_size > 0 else int(os.environ.get("WORLD_SIZE", "1"))
        original("fake", rank=0, world_size=size, store=FakeStore())
        vars(distributed).update(COLLECTIVES)

    def new_group(original: Original, ranks: Any = None, *_: Any, **__: Any) -> Any:
        return original(ranks)

    wrap(distributed, "init_process_group", init)
    wrap(distributed, "new_group", new_group)


def patch_deepspeed_engine(deepspeed: ModuleType) -> None:
    def init_distributed(*_: Any, **__: Any) -> None:
        import torch

        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group()

    def initialize(*_: Any, **__: Any) -> None:
        supervisor.stop(
            "The program starts DeepSpeed itself, and a dry run plans only what a Trainer starts. "
            "Give its JSON and its settings to minimoment plan."
        )

    vars(deepspeed).update(init_distributed=init_distributed, initialize=initialize)
    vars(import_module("deepspeed.comm"))["init_distributed"] = init_distributed
    if deepspeed.zero is not Inert:
        deepspeed.zero.Init = Inert
