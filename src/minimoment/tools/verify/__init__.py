"""Train a tiny model under a set-up's DeepSpeed config, and compare it with one plain process.

The command's own process imports no framework: `prepare` turns the set-up into a `VerifyJob`, and
`launch` runs `rank` in child processes. There `measure` trains through `engine`, and
`diagnosis` holds them against `reference`.
"""
