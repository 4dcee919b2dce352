"""What programs may rely on: names, arguments, hooks, flags and variables.

After adding to it, run `python tests/test_public_api.py`. A line that goes breaks a program.
"""

import argparse
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import opdock
from opdock import cli, hookspecs

ROOT = Path(__file__).parents[1]
PINNED = ROOT / "tests/public_api.txt"
MADE_ONLY_BY_OPDOCK = ("opdock.Accelerator", "opdock.ops.LoadedOp")


def describe(name, value):
    if inspect.ismodule(value):
        for each in value.__all__:
            yield from describe(f"{name}.{each}", getattr(value, each))
        return
    yield name + ("" if name in MADE_ONLY_BY_OPDOCK else arguments(value))
    if inspect.isclass(value):
        ours = [each for each in value.__mro__ if each.__module__.startswith("opdock")]
        members = {key for each in ours for key in (*vars(each), *inspect.get_annotations(each))}
        for member in sorted(members - fields(value)):
            if not member.startswith("_"):
                yield f"{name}.{member}{arguments(getattr(value, member, None))}"


def fields(kind):
    if dataclasses.is_dataclass(kind):
        return {each.name for each in dataclasses.fields(kind)}
    return set(getattr(kind, "_fields", ()))


def arguments(value):
    makers = ("__init__", "__new__") if inspect.isclass(value) else ()
    is_ours = any(inspect.isfunction(getattr(value, each)) for each in makers)
    if not (inspect.isfunction(value) or inspect.ismethod(value) or is_ours):
        return ""
    signature = inspect.signature(value)
    plain = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    text = str(inspect.Signature([each for each in plain if each.name != "self"]))
    return re.sub(r" at 0x\w+", "", text)


def flags(name, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                yield from flags(f"{name} {word}", inner)
        elif action.dest != "help":
            yield f"{name} {' '.join(action.option_strings) or action.dest.upper()}"
    yield name


def public_api():
    yield from describe("opdock", opdock)
    for hooks in (hookspecs.Hooks, hookspecs.RunnerHooks):
        yield from describe(f"opdock.hookspecs.{hooks.__name__}", hooks)
    for command in cli._COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"opdock.cli._{command}").add_arguments(parser)
        yield from flags(f"$ opdock {command}", parser)
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    source = "".join(file.read_text() for file in (ROOT / "core/opdock").rglob("*.py"))
    for variable in set(re.findall(r'"(OPDOCK_[A-Z_]+)"', source)):
        if variable in manual:
            yield f"${variable}"


def test_it_is_what_is_pinned():
    assert sorted(public_api()) == PINNED.read_text().splitlines()


def test_the_manual_names_all_of_it():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    words = set(re.findall(r"[\w-]+", manual))
    named = re.findall(
        r"^opdock\.(?:[a-z_]+\.)*(\w+)(?:\(|$)|^\$ .*(--[\w-]+)$", PINNED.read_text(), re.M
    )
    assert {name or flag for name, flag in named} - words == set()


def test_the_troubleshooting_page_quotes_real_messages():
    files = [*(ROOT / "core").rglob("*.py"), *(ROOT / "plugins").rglob("*.py")]
    source = "".join(file.read_text() for file in files)
    quoted = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert len(quoted) > 20
    assert [message for message in quoted if message not in source] == []


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(public_api())))
