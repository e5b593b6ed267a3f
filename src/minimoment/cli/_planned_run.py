"""What `minimoment run --dry-run` and `--fit` do in the process that reaches `train()`.

Each `start_` function runs in every Python process of the user's command, so it imports little.
"""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

import wrapt

from minimoment.cli._output import say, say_wrapped
from minimoment.core.errors import InputError
from minimoment.core.extras import require
from minimoment.trainers import request
from minimoment.trainers.registration import register

if TYPE_CHECKING:
    from minimoment.tools.fit.choice import Way
    from minimoment.tools.plan.from_trainer.subject import Subject

#: A framework's module, and the module of `tools/fit` that patches it.
_FITTED = {
    "transformers.trainer": "hf",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
}


@cache
def start_dry_run() -> None:
    from minimoment.tools.dry_run.patches import install

    install(_print_dry_run)


def _print_dry_run(trainer: Any) -> None:
    from minimoment.cli._fit_report import choice_json, print_choice
    from minimoment.cli.plan import print_plan
    from minimoment.tools.dry_run import gpu, modes, supervisor
    from minimoment.tools.fit.choice import choose
    from minimoment.tools.plan.from_trainer.hf import subject_of
    from minimoment.tools.plan.from_trainer.run import LiveRun

    with supervisor.reporting() as options:
        with redirect_stdout(sys.stderr):
            subject = subject_of(trainer, visible_gpus=gpu.visible_gpus())
            modes.turn_off()
            run = LiveRun(subject, options.flags, isolated=False)
        setup, extra = run.setup, {"longest_batch": run.batch.as_json()}
        if (request.current() or request.Request()).fit:
            choice = choose(run)
            extra |= {"fit": choice_json(choice)}
            if not options.as_json:
                print_choice(run, choice)
                say()
            setup, plan = setup.with_flags(choice.way.flags if choice.way else []), choice.plan
        else:
            plan = run.plan()
        print_plan(setup, plan, run.build_job, as_json=options.as_json, extra=extra)


@cache
def start_fit() -> None:
    def patch(module: ModuleType) -> None:
        require("transformers", extra="hf")
        import_module(f"minimoment.tools.fit.{_FITTED[module.__name__]}").patch_trainer(
            module, _decide
        )

    register()  # First, so that this patch comes around its own.
    for name in _FITTED:
        wrapt.register_post_import_hook(patch, name)


def _decide(make_subject: "Callable[[], Subject]") -> "Way":
    """Choose on the first rank, and tell the others. Exit if no way is enough."""
    from minimoment.tools.fit import hardware
    from minimoment.tools.fit.choice import Way

    way: Way | None = Way()
    with redirect_stdout(sys.stderr):
        try:
            subject = make_subject()  # On every rank, since its loader may take a collective.
            memory = hardware.measure(subject.device)
            if hardware.rank() == 0:
                way = _choose_and_print(subject, memory)
        except Exception as error:  # The run may well fit, and has all of its own errors ahead.
            cause = error if isinstance(error, InputError) else repr(error)
            say_wrapped(f"minimoment --fit cannot plan this run, and leaves it as it is. {cause}")
    way = hardware.on_every_rank(way)[0]
    if way is None:
        say("error: The run does not fit, so --fit has stopped it.", stderr=True)
        sys.exit(2)
    return way


def _choose_and_print(subject: "Subject", memory: dict[str, Any]) -> "Way | None":
    from minimoment.cli._advice import print_mildest
    from minimoment.cli._fit_report import print_choice
    from minimoment.tools.fit.choice import choose
    from minimoment.tools.plan.changes import ChangeSearch
    from minimoment.tools.plan.from_trainer.run import LiveRun

    run = LiveRun(subject, isolated=True, memory=memory)
    choice = choose(run)
    print_choice(run, choice)
    say_wrapped(run.batch.description, indent="  ", hanging="  ")
    if choice.way is None:
        search = ChangeSearch(run.setup, choice.plan, build=run.build_job)
        print_mildest(run.setup, search.mildest, search.host_limit)
    return choice.way
