"""Stage 4: reads the collected keys as their framework would, and finds the DeepSpeed config.

Read `translation.py` first. It calls `deepspeed_lookup.py`, which builds the `DeepSpeedConfig` that
`deepspeed.py` defines. `deepspeed_keys.py` lists the keys that such a config may have.
"""
