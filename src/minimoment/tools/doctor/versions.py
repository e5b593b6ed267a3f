"""Finds the releases of the libraries that a run will use, from `--versions` or this machine."""

import re
from dataclasses import dataclass
from functools import cache
from importlib import metadata

from packaging.version import Version

from minimoment.core.errors import InputError, choices_hint
from minimoment.tools.runconfig.origins import short_repr

#: Every report names the releases of these two.
TITLES = {"deepspeed": "DeepSpeed", "transformers": "transformers"}
#: `--versions` accepts these too, so that a list can be pasted. Rules use only some of them.
_OTHER_LIBRARIES = (
    *("accelerate", "torch", "peft", "trl", "bitsandbytes", "torchao"),
    *("llamafactory", "ms-swift", "axolotl", "paddlenlp", "paddlepaddle"),
)
_UNKNOWN = "unknown"


@dataclass(frozen=True)
class Release:
    """A library's release.

    Attributes:
        text: The version, or None if it is not known.
        given: Whether `--versions` named it. If not, it is the release that is installed here.
    """

    library: str
    text: str | None
    given: bool = False

    def within(self, first: str = "0", fixed: str | None = None) -> bool | None:
        """Whether it is `first` or later, and before `fixed`. None if it is not known."""
        if self.text is None:
            return None
        version = _base_version(self.text)
        return Version(first) <= version and (fixed is None or version < Version(fixed))

    @property
    def is_installed(self) -> bool:
        """Whether it is the release that is installed here."""
        installed = _installed(self.library)
        return bool(
            self.text and installed and _base_version(self.text) == _base_version(installed)
        )

    def unless_given(self) -> "Release":
        """This release if `--versions` named it, and otherwise an unknown release."""
        return self if self.given else Release(self.library, None)

    def __str__(self) -> str:
        return f"{TITLES.get(self.library, self.library)} {self.text or '(release unknown)'}"


def _base_version(version: str) -> Version:
    """A build such as 0.18.0+1a2b3c, 5.3.0.dev0 or 0.14.0-patched counts as its release."""
    match = re.match(r"\d{1,9}(\.\d{1,9}){0,2}", version)
    return Version(match[0] if match else "0")


def find_releases(versions: str = "") -> dict[str, Release]:
    """The releases that `versions` names, as in "deepspeed=0.12.6", and else the installed ones."""
    given: dict[str, str | None] = {}
    for pair in re.split(r"[,\s]+", re.sub(r"\s*=+\s*", "=", versions.lower())):
        name, _, version = pair.partition("=")
        if not pair:
            continue
        if name not in (*TITLES, *_OTHER_LIBRARIES):
            raise InputError(
                f"--versions: {short_repr(name)} is not a library. {choices_hint(name, TITLES)}"
            )
        if not re.fullmatch(rf"v?\d+\.\d+[\w.+-]*|{_UNKNOWN}", version, re.ASCII):
            fix = f"Write {name}=1.2.3, or {name}=unknown."
            raise InputError(f"--versions: {short_repr(pair)} has no release. {fix}")
        given[name] = None if version == _UNKNOWN else version.removeprefix("v")
    releases = {}
    for name in (*TITLES, *_OTHER_LIBRARIES):
        if name in given:
            releases[name] = Release(name, given[name], given=True)
        else:
            releases[name] = Release(name, _installed(name))
    return releases


@cache
def _installed(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None
