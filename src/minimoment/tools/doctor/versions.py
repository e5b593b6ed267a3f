"""The releases of the libraries that a run will use."""

import re
from dataclasses import dataclass
from functools import cache
from importlib import metadata

from packaging.version import Version

from minimoment.core.errors import InputError, nearest
from minimoment.tools.runconfig.origins import brief

#: Every report names the releases of these two.
TITLES = {"deepspeed": "DeepSpeed", "transformers": "transformers"}
#: A few rules depend on some of these, and all belong in a list of a run's versions.
_OTHERS = (
    *("accelerate", "torch", "peft", "trl", "bitsandbytes", "torchao"),
    *("llamafactory", "ms-swift", "axolotl", "paddlenlp", "paddlepaddle"),
)
_UNKNOWN = "unknown"


@dataclass(frozen=True)
class Release:
    """A library's release. `text` is None if it is not known. `given` is whether the user said."""

    library: str
    text: str | None
    given: bool = False

    def within(self, first: str = "0", fixed: str | None = None) -> bool | None:
        """Whether it is `first` or later, and before `fixed`. None if it is not known."""
        if self.text is None:
            return None
        here = _release(self.text)
        return Version(first) <= here and (fixed is None or here < Version(fixed))

    @property
    def is_here(self) -> bool:
        """Whether it is the release that is installed here."""
        installed = _installed(self.library)
        return bool(self.text and installed and _release(self.text) == _release(installed))

    def unless_given(self) -> "Release":
        """The same, but unknown if it is only the one that is installed here."""
        return self if self.given else Release(self.library, None)

    def __str__(self) -> str:
        return f"{TITLES.get(self.library, self.library)} {self.text or '(release unknown)'}"


def _release(version: str) -> Version:
    """A build such as 0.18.0+1a2b3c, 5.3.0.dev0 or 0.14.0-patched counts as its release."""
    found = re.match(r"\d{1,9}(\.\d{1,9}){0,2}", version)
    return Version(found[0] if found else "0")


def find_releases(versions: str = "") -> dict[str, Release]:
    """Those in `deepspeed=0.12.6,transformers=4.36.2`, and the installed ones for the rest."""
    given: dict[str, str | None] = {}
    for pair in re.split(r"[,\s]+", re.sub(r"\s*=+\s*", "=", versions.lower())):
        name, _, version = pair.partition("=")
        if not pair:
            continue
        if name not in (*TITLES, *_OTHERS):
            raise InputError(f"--versions: {brief(name)} is not a library. {nearest(name, TITLES)}")
        if not re.fullmatch(rf"v?\d+\.\d+[\w.+-]*|{_UNKNOWN}", version, re.ASCII):
            raise InputError(
                f"--versions: {brief(pair)} has no release. Write {name}=1.2.3, or {name}=unknown."
            )
        given[name] = None if version == _UNKNOWN else version.removeprefix("v")
    return {
        name: Release(name, given[name], True) if name in given else Release(name, _installed(name))
        for name in (*TITLES, *_OTHERS)
    }


@cache
def _installed(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None
