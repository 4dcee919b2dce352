"""`opdock check`: run every op on every device of a backend, against float64 torch."""

import argparse

import opdock
from opdock.errors import OpdockError
from opdock.ops._op import BUILT_IN
from opdock.testing._cases import cases, serving


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("backend", nargs="?", help="default: the current accelerator")


def run(arguments: argparse.Namespace) -> int:
    accelerator = opdock.get_accelerator(arguments.backend)
    for device in map(accelerator.torch_device, accelerator.devices):
        for name in BUILT_IN:
            op = serving(accelerator, name, device)
            if name in accelerator.backend.kernels and not op.native:
                raise OpdockError(f"{name} has a kernel that cannot be loaded.", found=op.reason)
            for case in cases(name, device, 1):
                case.check()
            print(f"{name} on {device} ({op.origin}): matches float64 torch")
    return 0
