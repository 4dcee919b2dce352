"""Outside tools that tests need. CI installs them all, so there a missing one is a failure."""

import importlib.util
import os
import shutil

import pytest


def lacking(what):
    if os.environ.get("CI", "").lower() in ("1", "true"):
        pytest.fail(f"CI must provide {what}")
    pytest.skip(f"needs {what}")


def program(name):
    return shutil.which(name) or lacking(f"{name}, which .ci/run installs")


def package(name):
    if importlib.util.find_spec(name) is None:
        lacking(f"{name}, which requirements/dev.txt names")
