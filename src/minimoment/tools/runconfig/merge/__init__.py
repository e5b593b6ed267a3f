"""Stage 4: each setting is decided once, from flags, files and defaults. `setup` drives it."""
