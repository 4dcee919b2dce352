"""`opdock check`: run every op on every device of a backend, against plain torch."""

import argparse

import opdock
from opdock._text import printable
from opdock.errors import OpdockError
from opdock.ops._op import declaration, op_names
from opdock.testing._cases import cases, serving


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("backend", nargs="?", help="default: the current accelerator")


def run(arguments: argparse.Namespace) -> int:
    accelerator = opdock.get_accelerator(arguments.backend)
    for device in map(accelerator.torch_device, accelerator.devices):
        for name in op_names():
            op = serving(accelerator, name, device)
            has_kernel = (
                op.name in accelerator.backend.kernels
                or accelerator.name in declaration(name).sources
            )
            if has_kernel and not op.native:
                raise OpdockError(f"{name} has a kernel that cannot be loaded.", found=op.reason)
            checks = [case.check() for case in cases(name, device, 1)]
            verdict = f"{len(checks)} cases are right" if checks else "it has no examples to check"
            print(printable(f"{name} on {device} ({op.origin}): {verdict}"))
    return 0
