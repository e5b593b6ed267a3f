"""Stage 3: tells what each file is and whose keys it holds, and collects them as `Sources`.

Read `sources.py` first. For a JSON or YAML file it calls `recognition.py`, and `launcher.py` if the
file is Accelerate's. For a script it calls `launch.py`, which finds the training command and has
`flags.py` read its flags. `unsupported.py` refuses the frameworks that minimoment does not read.
"""
