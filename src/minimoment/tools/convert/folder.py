"""Convert a Trainer's checkpoint folder into a new one, which appears whole or not at all."""

import os
import shutil
import tempfile
from pathlib import Path

from minimoment.core.errors import InputError, check_choice, some_of
from minimoment.tools.convert import files
from minimoment.tools.convert.geometry import Geometry
from minimoment.tools.convert.optimizer_files import Report, Rewriter, zero_shapes
from minimoment.torch.engines import deepspeed

TARGETS = ("adamw_torch", "adamw_torch_fused")
_ARGUMENTS = "training_args.bin"
_REFUSED = {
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
    folder: Path, output: Path, to: str = TARGETS[0], report: Report = lambda *_: None
) -> bool:
    """Write `folder`, as the Trainer with `--optim TO` would have saved it, to `output`.

    Returns whether it had remainders, which torch's AdamW has no place for.
    """
    check_choice("--to", to, TARGETS)
    try:
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Name one such as checkpoint-500.")
        if output.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{output} lies in {folder}, which is only read. Name another folder.")
        _check_new(output)
        optimizers, record = _optimizer_files(folder)
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".converting-", dir=output.parent) as scratch:
            draft = Path(scratch, "checkpoint")
            rewriter = Rewriter(Geometry(folder), to.endswith("_fused"), report)
            shapes, remainders = zero_shapes(optimizers, record) if record else None, False
            for file in optimizers:
                target = draft / file.relative_to(folder)
                target.parent.mkdir(parents=True, exist_ok=True)
                remainders |= rewriter.rewrite(file, target, shapes)
            if (folder / _ARGUMENTS).exists():
                files.rewrite_arguments(folder / _ARGUMENTS, draft / _ARGUMENTS, to)
            _copy_rest(folder, draft)
            _check_new(output)
            draft.rename(output)
    except OSError as error:
        raise InputError(f"{folder} could not be converted to {output}: {error}") from error
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"The state in {folder} is not as minimoment saves it: {error!r}"
        ) from error
    return remainders


def _check_new(output: Path) -> None:
    if os.path.lexists(output):
        raise InputError(f"{output} exists, and is never overwritten. Name a new folder.")


def _optimizer_files(folder: Path) -> tuple[list[Path], Path | None]:
    """The files to rewrite and, under ZeRO, the engine's own record."""
    for pattern, kind in _REFUSED.items():
        if any(folder.glob(pattern)):
            raise InputError(f"{folder} cannot be converted: it is {kind}.")
    steps = sorted(path for path in folder.glob("global_step*") if path.is_dir())
    if len(steps) > 1:
        raise InputError(f"{folder} has several checkpoints: {some_of(s.name for s in steps)}.")
    if steps:
        return deepspeed.checkpoint_files(steps[0])
    found = [
        folder / name for name in ("optimizer.pt", "optimizer.bin") if (folder / name).exists()
    ]
    if not found:
        raise InputError(
            f"{folder} has no optimizer.pt, optimizer.bin or global_step folder. It is not a "
            "Trainer's checkpoint, or was saved with save_only_model."
        )
    return found, None


def _copy_rest(folder: Path, draft: Path) -> None:
    """Copy what the draft lacks. The input may be read-only, so its modes are left behind."""
    draft.mkdir(exist_ok=True)
    for path in folder.iterdir():
        if path.is_dir():
            _copy_rest(path, draft / path.name)
        elif not (draft / path.name).exists():
            shutil.copyfile(path, draft / path.name)
