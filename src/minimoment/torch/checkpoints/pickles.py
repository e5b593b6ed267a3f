"""Optimizers that release 0.1.0 pickled whole. Their classes have other names now."""

import sys
from types import ModuleType
from typing import Any

from minimoment.step.parameters import ParameterInfo
from minimoment.torch import registry

# A pickle names the optimizer's class first, which imports this before the others are looked up.
_tracked = sys.modules["minimoment.core.tracked"] = ModuleType("minimoment.core.tracked")
vars(_tracked).update(Tracked=ParameterInfo)
vars(registry).update(Roster=registry.GroupRecord, Member=registry.TensorRecord)


def migrate(state: dict[str, Any]) -> dict[str, Any]:
    """What `__getstate__` of any release returned, as this one's does."""
    if "rosters" in (old := vars(state["_registry"])):
        old["groups"], old["parameters"] = old.pop("rosters"), old.pop("tracked")
        for member in (vars(member) for record in old["groups"] for member in record.members):
            member["parameters"], member["layout"] = member.pop("tracked"), member.pop("holding")
    return {"max_grad_ratio": "auto", "_momentum": True, "skipped_steps": 0, **state}
