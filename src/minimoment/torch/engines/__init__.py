"""One file for each sharding engine. Each says what a tensor in `param_groups` holds."""
