"""Reading a training set-up from the files and flags that its owner already has.

Nothing here imports a framework, and nothing that is read is ever run.
"""

from minimoment.advice.setup.origins import Entry, Origin
from minimoment.advice.setup.settings import Settings

__all__ = ["Entry", "Origin", "Settings"]
