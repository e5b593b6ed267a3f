"""Reading a training set-up from the files and flags that its owner already has.

Nothing here imports a framework, and nothing that is read is ever run. Text becomes entries
(`documents`, `shell`, `launch`, `flags`), the entries are gathered (`sources`), and each setting is
then decided once (`sharding`, `training`, `optimizer`).
"""

from minimoment.advice.setup.deepspeed import DeepSpeedConfig
from minimoment.advice.setup.flags import split_words
from minimoment.advice.setup.origins import Entry, Origin
from minimoment.advice.setup.reader import Setup, read_setup
from minimoment.advice.setup.settings import Settings

__all__ = ["DeepSpeedConfig", "Entry", "Origin", "Settings", "Setup", "read_setup", "split_words"]
