"""Stage 3: whose keys a file holds (`sources`), and the DeepSpeed config that they lead to."""
