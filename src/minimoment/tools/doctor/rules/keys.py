"""Keys and values that DeepSpeed does not have."""

from collections import Counter
from collections.abc import Iterator
from difflib import get_close_matches
from itertools import islice

from minimoment.tools.doctor.evidence import source
from minimoment.tools.doctor.rule import MissingInput, Problem, Problems, RunCase, error_if, rule
from minimoment.tools.doctor.validation import ZERO_SIZE, find_refusals, keys_to_validate
from minimoment.tools.runconfig.translate.deepspeed import get
from minimoment.tools.runconfig.translate.deepspeed_keys import (
    COMMENT_KEY,
    FIRST_UNLISTED_RELEASE,
    REFUSING_FROM,
    dotted,
    keys_of,
    unknown_keys,
)

_MAX_REPORTED = 40


@rule(
    "A key of the DeepSpeed JSON is misspelt or misplaced, at any depth. DeepSpeed refuses one in "
    "`zero_optimization`, `params` and the monitors' sections, and from 0.17.1 in `fp16` and "
    "`bf16`. It ignores any other in silence.",
    "Correct the key, or remove it.",
    source("deepspeed", "config.py"),
    source("deepspeed", "config_utils.py"),
)
def unknown_key(case: RunCase) -> Problems:
    config = case.setup.deepspeed
    if not config or config.source != "json":
        return
    for section, key, known in islice(unknown_keys(config.written), _MAX_REPORTED):
        refused_from = REFUSING_FROM.get(section) or REFUSING_FROM.get(section.partition(".")[0])
        # `DeepSpeedConfigModel.__init__` drops every "auto" before it checks the keys:
        # https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/config_utils.py#L56
        dropped = get(config.written, dotted(section, key)) == "auto" and "params" not in section
        if refused_from is None or dropped or case.deepspeed.within(fixed=refused_from):
            if COMMENT_KEY.match(key):
                continue
            refused, message = None, "DeepSpeed does not read this key here, and will not say so."
        else:
            refused = case.deepspeed.within(refused_from, FIRST_UNLISTED_RELEASE)
            releases = "0.20 and earlier" if refused_from == "0" else f"{refused_from} to 0.20"
            message = f"DeepSpeed {releases} do not know this key here, and will refuse it."
        fix, where = _suggest_key(key, section, known), config.origin(dotted(section, key))
        yield Problem(error_if(bool(fix) or refused), where, message, fix)


def _suggest_key(key: str, section: str, known: list[str]) -> str:
    """A fix that names the closest key of this section, its parent or a subsection, if any."""
    section_of_key = dict(_neighbours(section, known)) | dict.fromkeys(known, section)
    matches = get_close_matches(key.lower()[:100], list(section_of_key), n=1, cutoff=0.8)
    if not matches:
        return ""
    closest = matches[0]
    right_section = section_of_key[closest]
    if right_section == section:
        return f'Did you mean "{closest}"?'
    move = f'Move it inside "{right_section}"' if right_section else "Move it to the top level"
    return f"{move}." if closest == key else f'{move}, as "{closest}".'


def _neighbours(section: str, known: list[str]) -> Iterator[tuple[str, str]]:
    """Each key that exactly one subsection or the parent section has, with that section."""
    sections = [dotted(section, key) for key in known]
    sections += [section.rpartition(".")[0]] if section else []
    pairs = [(key, other) for other in sections for key in keys_of(other)]
    counts = Counter(key for key, _ in pairs)
    return ((key, other) for key, other in pairs if counts[key] == 1)


@rule(
    "DeepSpeed's own config classes refuse a value, or a key that this release does not have. "
    "They are asked if the run's release is the one installed here.",
    "Correct the value, or remove the key.",
    source("deepspeed", "config.py"),
    source("deepspeed", "zero/config.py"),
)
def deepspeed_refuses(case: RunCase) -> Problems:
    config, release = case.setup.deepspeed, case.deepspeed
    if not config or config.source != "json":
        return
    unusual = keys_to_validate(config.resolved)
    if not unusual:
        return
    if not release.is_installed:
        raise MissingInput(f"{release if release.text else 'DeepSpeed'} installed")
    try:
        refusals = find_refusals(unusual)
    except OSError as error:
        raise MissingInput(f"a DeepSpeed that starts ({error})") from None
    unknown = {dotted(section, key) for section, key, _ in unknown_keys(config.written)}
    both_precisions = all(
        get(config.resolved, f"{name}.enabled") is True for name in ("fp16", "bf16")
    )
    for key, kind, message in refusals:
        # unknown-key, fractional-bucket and two-precisions say more about these.
        if (
            key in unknown
            or (kind == "int_from_float" and ZERO_SIZE.fullmatch(key))
            or (both_precisions and "simultaneously" in message)
        ):
            continue
        message = "It has no such key" if kind.endswith("extra_forbidden") else message[:300]
        where = config.origin(key) if key else config.config_origin
        yield Problem("error", where, f"{release} refuses this: {message.strip().rstrip('.')}.")
