"""Stops a dry run from saving hollow weights, from uploading, and from downloading weights."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from minimoment.tools.dry_run.packages import Inert
from minimoment.trainers.patching import wrap

Original = Callable[..., Any]
_WEIGHT_FILES = ["*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.onnx*", "*.h5"]
_WEIGHT_FILES += ["*.msgpack", "*.ot", "*.tflite"]
#: Every change to a repository on the Hub goes through one of these.
_HUB_WRITES = (
    *("create_repo", "create_commit", "preupload_lfs_files", "create_branch", "create_tag"),
    *("upload_file", "upload_folder", "upload_large_folder", "update_repo_settings"),
    *("delete_repo", "delete_branch", "delete_tag", "move_repo", "super_squash_history"),
)


def _nothing(*_: Any, **__: Any) -> Any:
    """Does nothing in a dry run."""
    return Inert


def patch_hub(hf_api: ModuleType) -> None:
    for name in filter(vars(hf_api.HfApi).__contains__, _HUB_WRITES):
        setattr(hf_api.HfApi, name, _nothing)
        setattr(hf_api, name, _nothing)


def patch_snapshot_download(module: ModuleType) -> None:
    """Of the Hub or of ModelScope. A data set is downloaded whole."""

    def download(original: Original, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("repo_type") in (None, "model"):
            ignored = kwargs.get("ignore_patterns") or []
            ignored = [ignored] if isinstance(ignored, str) else ignored
            kwargs["ignore_patterns"] = [*ignored, *_WEIGHT_FILES]
        return original(*args, **kwargs)

    wrap(module, "snapshot_download", download)


def patch_torch_save(torch: ModuleType) -> None:
    wrap(torch, "save", _unless_hollow)


def patch_safetensors(module: ModuleType) -> None:
    wrap(module, "save_file", _unless_hollow)
    wrap(module, "save_model", _unless_hollow)


def _unless_hollow(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Zeros must never replace a user's weights. Data that a script caches is saved as usual."""
    from torch import nn

    from minimoment.tools.dry_run.hollow import is_hollow
    from minimoment.torch.dispatch import leaves_of

    saved = leaves_of((args, kwargs))
    if not any(isinstance(each, nn.Module) or is_hollow(each) for each in saved):
        original(*args, **kwargs)


def patch_save_pretrained(module: ModuleType) -> None:
    """Of transformers' models, or of PEFT's."""
    cls = getattr(module, "PeftModel", None) or module.PreTrainedModel
    cls.save_pretrained = _nothing


def patch_push_to_hub(module: ModuleType) -> None:
    """Of transformers' models, tokenizers and processors, or of data sets."""
    for name in ("PushToHubMixin", "Dataset", "DatasetDict"):
        if hasattr(module, name):
            getattr(module, name).push_to_hub = _nothing


def patch_tensorboard(module: ModuleType) -> None:
    vars(module)["SummaryWriter"] = Inert
