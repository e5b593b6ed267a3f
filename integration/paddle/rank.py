"""train.py on one of several gloo ranks."""

import runpy
from pathlib import Path

from tests.paddle import fleet_stand_ins

fleet_stand_ins.become_rank()
fleet_stand_ins.allow_split_param()
fleet_stand_ins.allow_flex_checkpoints()
runpy.run_path(str(Path(__file__).with_name("train.py")), run_name="__main__")
