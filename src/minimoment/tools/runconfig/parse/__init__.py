"""Stage 2: text to keys and values, each with its line. Nothing here knows what they mean."""
