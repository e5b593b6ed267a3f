"""The plugin for axolotl."""

from typing import Any

from axolotl.integrations.base import BasePlugin

from minimoment.core.algorithms import NAMES
from minimoment.core.errors import InputError
from minimoment.trainers.registration import register


class MinimomentPlugin(BasePlugin):
    """Makes our names known to axolotl's `optimizer`, on every rank.

    ```yaml
    plugins:
      - minimoment.trainers.axolotl.MinimomentPlugin
    optimizer: adamw_factored
    ```
    """

    def register(self, cfg: dict[str, Any]) -> None:
        register()
        if cfg.get("optimizer") in NAMES and cfg.get("relora"):
            raise InputError(
                f"relora prunes torch's own moments, which {cfg['optimizer']} does not keep. "
                "Take out relora, or use optimizer: adamw_torch."
            )
