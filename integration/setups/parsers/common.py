"""What the `of_*.py` scripts share: a process without a network, and the launchers' own parsers.

Each script gets a command's words from `survey.py`, and answers with some fields of minimoment's
`RunSettings`, where "engine" is "deepspeed", "fsdp", "megatron" or "plain".
"""

import json
import os
import socket
import sys
from contextlib import redirect_stdout
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock


class _MockedModules(MetaPathFinder, Loader):
    def __init__(self, names):
        self.names = names

    def find_spec(self, name, path, target=None):
        if any(f"{name}.".startswith(f"{absent}.") for absent in self.names):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(__spec__=spec, __path__=[], __name__=spec.name, __version__="99")

    def exec_module(self, module):
        pass


def isolate(*unneeded):
    """Block the network and the GPU's set-up, and mock the modules that no parser calls."""
    refuse = mock.Mock(side_effect=OSError("no network"))
    socket.socket.connect = socket.getaddrinfo = refuse
    import torch.distributed
    import transformers

    torch.distributed.init_process_group = refuse
    arguments = transformers.TrainingArguments
    arguments.__post_init__, arguments.deepspeed_plugin = lambda _: None, mock.MagicMock()
    arguments.world_size = property(lambda _: int(os.environ["WORLD_SIZE"]))
    sys.meta_path.insert(0, _MockedModules(unneeded))


def serve(parse):
    """Answer each command on standard input with its settings, or with why it was refused."""
    answers = []
    for words, environment in json.load(sys.stdin):
        with mock.patch.dict(os.environ, environment), redirect_stdout(sys.stderr):
            try:
                words, launched = _launch(words)
                os.environ["WORLD_SIZE"] = str(launched.get("gpus", 1))
                settings = parse(words)
                plain = settings["engine"] == "plain"
                answers.append(settings | launched if plain else launched | settings)
            except (Exception, SystemExit) as error:
                answers.append(f"{type(error).__name__}: {error}")
    json.dump(answers, sys.stdout)


def _launch(words):
    """The words that the program gets, and the settings that its launcher decides."""
    if words[0] == "torchrun":
        from torch.distributed.run import parse_args

        args = parse_args(words[1:])
        gpus = {"gpus": int(args.nnodes) * int(args.nproc_per_node)} if args.nnodes else {}
        return [args.training_script, *args.training_script_args], gpus
    if words[0] == "accelerate":
        return _accelerate(words[2:])
    if words[0] == "deepspeed":
        from deepspeed.launcher.runner import parse_args

        args = parse_args(words[1:])
        return [args.user_script, *args.user_args], {}
    if per_node := os.environ.get("NPROC_PER_NODE"):
        return words, {"gpus": int(per_node) * int(os.environ.get("NNODES", 1))}
    return words[words[0] == "python" :], {}


def _accelerate(words):
    from accelerate.commands.launch import _validate_launch_command, launch_command_parser

    args = launch_command_parser().parse_args(words)
    program = [args.training_script, *args.training_script_args]
    if not args.config_file:
        return program, {"gpus": args.num_processes} if args.num_processes else {}
    with mock.patch("accelerate.commands.launch.is_bf16_available"):
        args = _validate_launch_command(args)[0]
    settings = {"gpus": args.num_processes}
    if args.use_deepspeed:
        zero = {"stage": args.zero_stage}
        zero["offload_optimizer"] = {"device": args.offload_optimizer_device or "none"}
        settings |= engine(args.deepspeed_config_file or {"zero_optimization": zero})
    return program, settings | (engine(fsdp=True) if args.use_fsdp else {})


def engine(deepspeed=None, fsdp=None):
    if not deepspeed:
        return {"engine": "fsdp" if fsdp else "plain"}
    config = json.loads(Path(deepspeed).read_text()) if isinstance(deepspeed, str) else deepspeed
    zero = config.get("zero_optimization", {})
    offload = zero.get("offload_optimizer", {}).get("device", "none")
    return {"engine": "deepspeed", "zero_stage": zero.get("stage", 0), "offload_optimizer": offload}


def lora(rank=0, targets=(), modules_to_save=(), bits=0):
    """The settings of LoRA. An empty `targets` means every linear layer."""
    settings = {"lora_rank": rank, "quantization_bit": bits or 0}
    if not rank:
        return settings
    names = [targets] if isinstance(targets, str) else list(targets)
    names = [] if {"all", "all-linear"} & set(names) else names
    return settings | {"lora_target": names, "modules_to_save": list(modules_to_save or ())}


def batch(args):
    """The batch settings in a Trainer's arguments."""
    return {
        "batch_size": args.per_device_train_batch_size,
        "gradient_accumulation_steps": args.gradient_accumulation_steps,
    }
