"""The measurements behind docs/one-card.md."""
