"""Held-out loss of every optimizer and format. See docs/quality.md."""
