"""The plugin that a user names in an axolotl config. Importing this module imports axolotl."""

from typing import Any

from axolotl.integrations.base import BasePlugin

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.core.errors import InputError
from minimoment.trainers.registration import register


class MinimomentPlugin(BasePlugin):
    """Makes axolotl's `optimizer` setting accept minimoment's names, on every rank.

    ```yaml
    plugins:
      - minimoment.trainers.axolotl.MinimomentPlugin
    optimizer: adamw_factored
    ```
    """

    def register(self, cfg: dict[str, Any]) -> None:
        register()
        # ReLoRA prunes the state under the keys of torch's AdamW, with `reset_optimizer`:
        # https://github.com/axolotl-ai-cloud/axolotl/blob/v0.19.0/src/axolotl/monkeypatch/relora.py#L173
        if cfg.get("optimizer") in OPTIM_NAMES and cfg.get("relora"):
            raise InputError(
                f"relora prunes torch's own moments, which {cfg['optimizer']} does not keep. "
                "Take out relora, or use optimizer: adamw_torch."
            )
