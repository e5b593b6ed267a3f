"""Counting the memory that tensors take."""

from minimoment.core.extras import require

require("torch", extra="torch")
