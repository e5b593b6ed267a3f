"""Reading a training set-up from the files and flags that its owner already has.

Nothing here imports a framework, and nothing that is read is ever run. Text becomes entries
(`documents`, `shell`, `launch`, `flags`), the entries are gathered (`sources`), and each setting is
then decided once (`sharding`, `training`, `optimizer`).
"""

from minimoment.runconfig.deepspeed import DeepSpeedConfig
from minimoment.runconfig.flags import split_words
from minimoment.runconfig.origins import Entry, Origin
from minimoment.runconfig.reader import Setup, read_setup
from minimoment.runconfig.settings import Settings

__all__ = ["DeepSpeedConfig", "Entry", "Origin", "Settings", "Setup", "read_setup", "split_words"]
