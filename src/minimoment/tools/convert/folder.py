"""Convert a Trainer's checkpoint folder into a new folder. `cli/convert.py` calls this.

The new folder is written under a temporary name and renamed last, so it is never left incomplete.
"""

import os
import shutil
import tempfile
from pathlib import Path

from minimoment.core.errors import InputError, check_choice, some_of
from minimoment.tools.convert import torch_files
from minimoment.tools.convert.block_search import BlockSearch
from minimoment.tools.convert.optimizer_files import FileConverter, Report, read_zero_shapes
from minimoment.torch.engines import deepspeed

TARGETS = ("adamw_torch", "adamw_torch_fused")
_ARGUMENTS_FILE = "training_args.bin"
#: The kinds of folder that cannot be converted, by a glob pattern that identifies each.
_UNSUPPORTED = {
    "optimizer_[0-9]*": "a sharded FSDP checkpoint. Resume it, and save with FULL_STATE_DICT",
    "global_step*/*expp_rank_*": "a checkpoint of DeepSpeed's expert parallelism",
    "*-of-*-optimizer.pt": "a checkpoint of FSDP on XLA",
    "optimizer.pt_*": "a checkpoint of SageMaker's model parallelism",
    "*.pdopt": "a checkpoint of Paddle",
    "optimizer*.safetensors": "a unified checkpoint of Paddle",
    "*.distcp": "a distributed checkpoint",
    "checkpoint-*": "a run's folder. Name one of the checkpoints in it",
}


def convert_checkpoint(
    folder: Path, output: Path, to: str = "adamw_torch", report: Report = lambda *_: None
) -> bool:
    """Write `folder` to `output`, as the Trainer would have saved it with `--optim TO`.

    Returns whether remainders were dropped. torch's AdamW has no place for them.
    """
    check_choice("--to", to, TARGETS)
    try:
        return _convert(folder, output, to, report)
    except OSError as error:
        raise InputError(f"{folder} could not be converted to {output}: {error}") from error
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"The state in {folder} is not as minimoment saves it: {error!r}"
        ) from error


def _convert(folder: Path, output: Path, to: str, report: Report) -> bool:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name one such as checkpoint-500.")
    if output.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{output} lies in {folder}, which is only read. Name another folder.")
    _check_does_not_exist(output)
    optimizer_files, engine_file = _find_optimizer_files(folder)

    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".converting-", dir=output.parent) as scratch:
        draft = Path(scratch, "checkpoint")
        converter = FileConverter(
            block_search=BlockSearch(folder),
            fused=to.endswith("_fused"),
            zero_shapes=read_zero_shapes(optimizer_files, engine_file) if engine_file else None,
            report=report,
        )
        dropped_remainders = False
        for file in optimizer_files:
            target = draft / file.relative_to(folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            dropped_remainders |= converter.convert(file, target)
        if (folder / _ARGUMENTS_FILE).exists():
            torch_files.rewrite_arguments(folder / _ARGUMENTS_FILE, draft / _ARGUMENTS_FILE, to)
        _copy_other_files(folder, draft)
        _check_does_not_exist(output)  # Something may have created it in the meantime.
        draft.rename(output)
    return dropped_remainders


def _check_does_not_exist(output: Path) -> None:
    if os.path.lexists(output):
        raise InputError(f"{output} exists, and is never overwritten. Name a new folder.")


def _find_optimizer_files(folder: Path) -> tuple[list[Path], Path | None]:
    """Return the files to convert and, for a ZeRO checkpoint, DeepSpeed's model states file."""
    for pattern, kind in _UNSUPPORTED.items():
        if any(folder.glob(pattern)):
            raise InputError(f"{folder} cannot be converted: it is {kind}.")
    zero_folders = sorted(path for path in folder.glob("global_step*") if path.is_dir())
    if len(zero_folders) > 1:
        names = some_of(path.name for path in zero_folders)
        raise InputError(f"{folder} has several checkpoints: {names}.")
    if zero_folders:
        return deepspeed.checkpoint_files(zero_folders[0])
    files = [path for path in (folder / "optimizer.pt", folder / "optimizer.bin") if path.exists()]
    if not files:
        raise InputError(
            f"{folder} has no optimizer.pt, optimizer.bin or global_step folder. It is not a "
            "Trainer's checkpoint, or was saved with save_only_model."
        )
    return files, None


def _copy_other_files(folder: Path, draft: Path) -> None:
    """Copy the files that the draft lacks. Permissions are not copied, as they may be read-only."""
    draft.mkdir(exist_ok=True)
    for path in folder.iterdir():
        if path.is_dir():
            _copy_other_files(path, draft / path.name)
        elif not (draft / path.name).exists():
            shutil.copyfile(path, draft / path.name)
