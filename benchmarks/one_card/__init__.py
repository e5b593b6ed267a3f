"""The measurements of docs/one-card.md."""
