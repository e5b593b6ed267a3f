"""Stage 2: turns text into plain data with line numbers. It knows no training framework.

Read `inputs.py` first: it chooses the parser. `documents.py` parses JSON and YAML. The other files
handle shell scripts: `grammar.py` builds the syntax tree, `expansion.py` expands variables,
`conditions.py` evaluates tests, `shell.py` walks the tree with those three, and `slurm.py` reads
`#SBATCH` lines.
"""
