"""`opdock report`. It must work even when plugins, compilers or torch are broken."""

import argparse
import json
import logging
import os
from collections.abc import Iterator
from typing import Any

from opdock._table import size, table
from opdock._text import printable
from opdock.cli._report_data import collect_report
from opdock.cli._secrets import redacted
from opdock.registry._output import summarize_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    logging.getLogger("opdock").addFilter(_filter_log)
    report = redacted(collect_report())
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_lines(report)))
    return 0


def _filter_log(record: logging.LogRecord) -> bool:
    record.msg, record.args = redacted(record.getMessage()), ()
    # These would repeat what the report shows.
    return not any(each in record.msg for each in ("backend is broken", "has no answer to"))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    versions = (f"{name} {version or 'missing'}" for name, version in report["versions"].items())
    rows = [
        ("accelerator", report["accelerator"] or "none"),
        ("choice", "\n".join(line.partition("\n")[0] for line in report["choice"]) or "none"),
        ("versions", ", ".join(versions)),
        ("cache", report["cache"] or "none: each process builds for itself"),
    ]
    for bundle in report["bundles"]:
        held = ", ".join(f"{count} for {target}" for target, count in bundle["kernels"].items())
        rows.append(("bundle", f"{bundle['folder']}: {held}"))
    rows += [("set", f"{name}={value}") for name, value in report["environment"].items()]
    rows += [("problem", problem) for problem in report["problems"]]
    yield from table(rows)
    for backend in report["backends"]:
        yield ""
        yield printable(f"{backend['name']}: {backend['state']} ({backend['provider']})")
        yield from table([row for row in _backend_rows(backend) if row[1]], indent=2)


def _backend_rows(backend: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "found", backend["reason"]
    yield "fix", backend["fix"]
    yield "output", summarize_output(backend["output"])
    if backend["name"] == "generic" and backend["device_type"] == "cpu":
        return
    yield "driver", backend["driver_version"] or ""
    devices = backend["devices"]
    for device, following in zip(devices, [*devices[1:], None], strict=False):
        facts = [device["name"], device["arch"], size(device["total_memory"])]
        facts += [device["cores"] and f"{device['cores']} cores"]
        yield f"device {device['index']}", ", ".join(filter(None, facts))
        if following is None or following["capabilities"] != device["capabilities"]:
            claims = device["capabilities"].items()
            yield "", "\n".join(table([(n, c["support"], c["reason"]) for n, c in claims]))
    yield "libraries", ", ".join(f"{name} {each}" for name, each in backend["libraries"].items())
    for each in backend["toolchains"]:
        name = " ".join(filter(None, (each["name"], each["version"])))
        verdict = f"\nrejected: {each['rejected']}" if each["rejected"] else ""
        yield "toolchain", f"{name}: {each['path']} ({each['found']}){verdict}"
    for op in backend["ops"]:
        why = f"\n{op['reason']}\nfix: {op['fix']}" if op["reason"] else ""
        why += f", in {os.path.dirname(op['file'])}" if op["status"] == "prebuilt" else ""
        yield "op", f"{op['name']} for {op['target'] or 'any device'}: {op['status']}{why}"
