"""Finds a model's modules and names as its author wrote them, without wrappers added later."""

from torch import nn

from minimoment.core.names import class_names
from minimoment.core.role_reader import LayerPath, NamedLayer

#: The attributes under which torch.compile, FSDP1 and activation checkpointing keep a module.
_TORCH_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
#: The same for PEFT. `clean_name` keeps these segments.
_PEFT_WRAPPED = ("base_layer", "original_module", "token_adapter")
#: Wrappers that keep a module under `module`, a name that ordinary models use too.
_PARALLEL = {"DistributedDataParallel", "DataParallel", "DeepSpeedEngine", "AveragedModel"}


def clean_name(name: str) -> str:
    """A parameter's name without the segments of torch.compile, FSDP1 and checkpoint wrappers."""
    return ".".join(part for part in name.split(".") if part not in _TORCH_WRAPPED)


def layer_names(name: str) -> list[str]:
    """The segments of a parameter's name that the model's author wrote."""
    parts = [part for part in clean_name(name).split(".") if part not in _PEFT_WRAPPED]
    if "modules_to_save" in parts:
        # PEFT adds this segment and the adapter's name after it.
        index = parts.index("modules_to_save")
        del parts[index : index + 2]
    if "parametrizations" in parts:
        parts = [part for part in parts[:-1] if part != "parametrizations"]
    return parts


def read_paths(model: nn.Module) -> dict[int, LayerPath]:
    """The path from the root to each module, by the module's id. Paths leave out wrappers."""
    paths: dict[int, LayerPath] = {}

    def visit(path: LayerPath) -> None:
        module_name, module = path[-1]
        if id(module) in paths:  # A shared module keeps its first path.
            return
        paths[id(module)] = path
        for name, child in module.named_children():
            if name == "modules_to_save":
                for copy in child.children():
                    visit((*path[:-1], NamedLayer(module_name, copy)))
            elif _wraps(module, name):
                visit((*path[:-1], NamedLayer(module_name, child)))
            else:
                visit((*path, NamedLayer(name, child)))

    visit((NamedLayer("", model),))
    return paths


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside torch.compile, DDP, DeepSpeed's engine and their like."""
    for name, child in model.named_children():
        if name not in _PEFT_WRAPPED and _wraps(model, name):
            return unwrapped(child)
    return model


def _wraps(module: nn.Module, name: str) -> bool:
    """Whether `module` is only a wrapper around its child `name`."""
    if name == "module":
        return not _PARALLEL.isdisjoint(class_names(module))
    return name in _TORCH_WRAPPED or name in _PEFT_WRAPPED
