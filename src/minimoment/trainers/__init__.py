"""One flag in the trainers that people already use."""
