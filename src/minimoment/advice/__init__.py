"""Advice on a training run before it starts: its set-up, its memory and its faults."""
