"""Open optimizer objects that an earlier release pickled, as in `torch.save(optimizer)`.

A pickle from release 0.1.0 uses other names for three classes and four attributes. Importing this
module registers the classes' old names, and `Optimizer.__setstate__` calls `migrate`.
"""

import sys
from types import ModuleType
from typing import Any

from minimoment.step.parameters import ParameterInfo
from minimoment.torch import registry

# Unpickling imports the optimizer's class first, and with it this module. So the old names exist
# by the time that they are looked up.
_old_module = ModuleType("minimoment.core.tracked")
vars(_old_module).update(Tracked=ParameterInfo)
sys.modules[_old_module.__name__] = _old_module
vars(registry).update(Roster=registry.GroupRecord, Member=registry.TensorRecord)


def migrate(state: dict[str, Any]) -> dict[str, Any]:
    """Bring what any release's `__getstate__` returned into this release's form."""
    registry_fields = vars(state["_registry"])
    if "rosters" in registry_fields:
        registry_fields["groups"] = registry_fields.pop("rosters")
        registry_fields["parameters"] = registry_fields.pop("tracked")
        for group_record in registry_fields["groups"]:
            for member in group_record.members:
                member_fields = vars(member)
                member_fields["parameters"] = member_fields.pop("tracked")
                member_fields["layout"] = member_fields.pop("holding")
    defaults = {"max_grad_ratio": "auto", "_momentum": True, "skipped_steps": 0}
    return {**defaults, **state}
