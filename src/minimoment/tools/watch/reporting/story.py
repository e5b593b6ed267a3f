"""Tells a run's troubles once and in order, each with its effects and a checkpoint before it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from minimoment.tools.findings import SEVERITIES, Finding
from minimoment.tools.watch.losses import non_finite, resumes
from minimoment.tools.watch.losses.blame import DIVERGED, SPIKE
from minimoment.tools.watch.losses.rules import LossRules
from minimoment.tools.watch.losses.trouble import Trouble
from minimoment.tools.watch.reporting.causes import with_known_causes
from minimoment.tools.watch.runs import Checkpoint, RecordedRun, Start

_NAN_GRADIENT, _GRADIENT_SPIKE = "non-finite-gradient", "gradient-spike"
_RISES = (SPIKE, DIVERGED)
_OF_NANS = (non_finite.RULE, _NAN_GRADIENT, "steps-skipped")
#: For each rule, the rules that its fault makes fire. At one step, the earlier entry is the cause.
_EFFECTS = {
    "engine-gradients-wrong": (DIVERGED,),
    "replicas-differ": (DIVERGED,),
    DIVERGED: (*_RISES, _GRADIENT_SPIKE, *_OF_NANS, "updates-lost", resumes.RULE),
    non_finite.RULE: _OF_NANS,
    _NAN_GRADIENT: _OF_NANS,
    SPIKE: (_GRADIENT_SPIKE, resumes.RULE),
}
#: How many stories of one rule about the loss a start gets, as notes and as anything worse.
_MAX_NOTES, _MAX_OTHERS = 3, 20


@dataclass
class Story:
    """A finding, and the first finding of each rule that followed from it, in order."""

    finding: Finding
    start: Start
    effects: list[Finding] = field(default_factory=list)


def tell(run: RecordedRun) -> list[Story]:
    """The run's stories in the order in which they happened, with the notes last."""
    stories = []
    of_loss = _troubles_of_loss(run)
    for index, start in enumerate(run.starts):
        troubles = [
            *_limited(_without_mixture(of_loss[start], len(start.steps))),
            *(_with_span(x, start) for x in with_known_causes(start)),
        ]
        for trouble, effects in _link(troubles):
            story = Story(_with_checkpoint(trouble, run, index), start, effects)
            if any(trouble.step in later.steps for later in run.starts[index + 1 :]):
                _mark_as_redone(story)
            stories.append(story)
    return sorted(stories, key=lambda story: story.finding.severity == "note")


def _troubles_of_loss(run: RecordedRun) -> dict[Start, list[Trouble]]:
    """A trouble that goes on over a resume is told once, with the start in which it began."""
    found: dict[tuple[Start, int, bool, bool], Trouble] = {}
    for index, start in enumerate(run.starts):
        if start.first is None:
            continue
        earlier = RecordedRun(run.name, run.starts[:index]).timeline()
        rules = LossRules({step: entry.record for step, entry in earlier.items()}, start.first.step)
        troubles = [trouble for record in start.steps.values() for trouble in rules.add(record)]
        for trouble in (*troubles, *rules.ongoing()):
            owner = start if trouble.step >= start.first.step else earlier[trouble.step].start
            rule = trouble.finding.rule
            key = owner, trouble.step, rule in _RISES, rule == resumes.RULE
            if owner is start or key not in found or trouble.last_step >= start.first.step:
                found[key] = trouble
    return {
        start: [trouble for (owner, *_), trouble in found.items() if owner is start]
        for start in run.starts
    }


def _without_mixture(troubles: list[Trouble], steps: int) -> list[Trouble]:
    """Modest spikes that come again and again are one of the data sets in a mixture."""
    spikes = [trouble for trouble in troubles if trouble.may_be_mixture]
    if len(spikes) < max(4, 0.015 * steps):
        return troubles
    habit = f"It is one of {len(spikes)} such spikes, as a mixture of data sets gives."
    return [
        each._replace(
            finding=replace(
                each.finding, severity="note", message=f"{each.finding.message} {habit}"
            )
        )
        if each.may_be_mixture
        else each
        for each in troubles
    ]


def _limited(troubles: Sequence[Trouble]) -> list[Trouble]:
    """The first troubles of each kind. The last of them says how many more there were."""
    kinds: dict[tuple[str, str], list[Trouble]] = {}
    for trouble in troubles:
        kinds.setdefault((trouble.finding.rule, trouble.finding.severity), []).append(trouble)
    kept = []
    for (_, severity), same in kinds.items():
        limit = _MAX_NOTES if severity == "note" else _MAX_OTHERS
        *firsts, last = same[:limit]
        if len(same) > limit:
            more = f"There were {len(same) - limit} more like it, the last at step {same[-1].step}."
            last = last._replace(
                finding=replace(last.finding, message=f"{last.finding.message} {more}")
            )
        kept += [*firsts, last]
    return kept


def _with_span(finding: Finding, start: Start) -> Trouble:
    """A recorded finding with the steps that it covers."""
    step = last = finding.step or 0
    if finding.rule in ("engine-gradients-wrong", "replicas-differ"):
        # The fault may have come just after the check before, and its harm does not heal.
        return Trouble(finding, max(start.steps, default=step), step - start.every)
    while last + 1 in start.steps and finding.rule in start.steps[last + 1].fired_rules:
        last += 1
    if finding.rule == _NAN_GRADIENT and finding.severity == "error":
        return Trouble(finding, last, step - 1)
    return Trouble(finding, last)


def _link(troubles: Sequence[Trouble]) -> list[tuple[Trouble, list[Finding]]]:
    """Each trouble that no other explains, with its effects."""
    order = list(_EFFECTS)

    def begins(trouble: Trouble) -> tuple[int, int]:
        rule = trouble.finding.rule
        return trouble.step - trouble.lead, order.index(rule) if rule in order else len(order)

    linked: list[list[Trouble]] = []
    for trouble in sorted(troubles, key=begins):
        joined = (each for each in reversed(linked) if _explains(each, trouble))
        if chain := next(joined, None):
            chain.append(trouble)
        else:
            linked.append([trouble])

    stories = []
    for head, *effects in sorted(linked, key=lambda chain: chain[0].step):
        firsts: dict[str, Finding] = {}
        for effect in sorted(effects, key=lambda trouble: trouble.step):
            firsts.setdefault(effect.finding.rule, effect.finding)
        for rule in _RISES if head.finding.rule in _RISES else [head.finding.rule]:
            firsts.pop(rule, None)
        stories.append((head, list(firsts.values())))
    return stories


def _explains(chain: Sequence[Trouble], effect: Trouble) -> bool:
    """A story is as severe as its first finding, so nothing worse may hide in it."""
    if SEVERITIES.index(effect.finding.severity) < SEVERITIES.index(chain[0].finding.severity):
        return False
    causes = (each for each in chain if effect.step <= each.last_step + 1)
    return any(effect.finding.rule in _EFFECTS.get(each.finding.rule, ()) for each in causes)


def _mark_as_redone(story: Story) -> None:
    """The latest weights are free of it, so it is only a note."""
    message = f"{story.finding.message} A later start has redone this step."
    story.finding = replace(story.finding, severity="note", message=message)
    story.effects = [replace(effect, severity="note") for effect in story.effects]


def _with_checkpoint(trouble: Trouble, run: RecordedRun, index: int) -> Finding:
    """Add the last checkpoint from before a trouble of the start with this index to its fix."""
    finding, limit = trouble.finding, trouble.last_good_step
    if limit is None or (finding.severity == "note" and finding.rule != resumes.RULE):
        return finding
    before: list[Checkpoint] = []
    for start in reversed(run.starts[: index + 1]):
        before[:0] = [each for each in start.checkpoints if each.step <= limit]
        limit = min(limit, start.first.step - 1) if start.first else limit
    if not before:
        return finding
    latest_step_at = {each.path: each.step for start in run.starts for each in start.checkpoints}
    before.sort(key=lambda each: (-each.step, len(each.path)))
    kept = (x for x in before if latest_step_at[x.path] == x.step and os.path.exists(x.path))
    checkpoint = next(kept, None)
    step, path = checkpoint or before[0]
    sentence = f"The last checkpoint from before it is {path}, of step {step}"
    if checkpoint is None:
        overwritten = latest_step_at[path] != step
        sentence += ", but it has been overwritten" if overwritten else ", but it is not there now"
    return replace(finding, fix=f"{finding.fix} {sentence}.")
