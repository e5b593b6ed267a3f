"""Train a tiny model under a set-up's DeepSpeed config, and compare it with one plain process.

The command's own process imports no framework: `prepare` turns the set-up into a `Job`, and
`launch` runs `rank` in child processes. There `trial` takes the measurements through `engine`, and
`diagnosis` holds them against `reference`.
"""
