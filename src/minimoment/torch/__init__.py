"""The PyTorch front end. Its public names are exported by `minimoment` itself."""

from minimoment.core.extras import require

require("torch", extra="torch")
