"""Building a transformers model from its config, without its weights."""

from minimoment.core.extras import require

require("torch", extra="torch")
