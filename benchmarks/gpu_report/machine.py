"""Print the device, its free memory and the libraries' releases as JSON: `machine.py DEVICE`."""

import json
import os
import platform
import sys
from importlib import metadata

import torch

from minimoment.core.errors import InputError
from minimoment.tools.bench.devices import describe_machine, parse_device

_LIBRARIES = ("triton", "numba", "transformers", "accelerate", "peft")


def main(name: str) -> None:
    device = parse_device(name)
    machine = describe_machine(device) | {
        "python": platform.python_version(),
        **{name: _release(name) for name in _LIBRARIES},
        "cores": len(os.sched_getaffinity(0)),
    }
    del machine["threads"]
    if device.type == "cuda":
        machine["runtime"] = torch.version.cuda or torch.version.hip
        machine["capability"] = "{}.{}".format(*torch.cuda.get_device_capability(device))
        machine["free_bytes"], machine["total_bytes"] = torch.cuda.mem_get_info(device)
    print(json.dumps(machine))


def _release(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed"


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except InputError as error:
        sys.exit(str(error))
