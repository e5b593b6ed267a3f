"""Builds a transformers model from its config, without its weights, for `plan` and other tools.

Read `models.py` first. It calls `config_file.py` to read a config.json, and `remote.py` for a model
that transformers does not have built in.
"""
