"""Prints a PYTHONPATH that runs opdock and its plugins from the checkout, uninstalled."""

import importlib.util
import os
import re
from pathlib import Path

root = Path(__file__).resolve().parents[2]
site = root / ".tools/checkout"
plugins = sorted(root.glob("plugins/*/"))

for plugin in plugins:
    info = site / f"opdock_{plugin.name}.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    version = re.search(r'^version = "(.*)"', (plugin / "pyproject.toml").read_text(), re.M)[1]
    (info / "METADATA").write_text(f"Name: opdock-{plugin.name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(f"[opdock]\n{plugin.name} = opdock_{plugin.name}\n")

if not importlib.util.find_spec("importlib_metadata"):  # the standard library's is only slower
    (site / "importlib_metadata.py").write_text("from importlib.metadata import distributions\n")

folders = [root / "core", *plugins, site, *filter(None, [os.environ.get("PYTHONPATH")])]
print(os.pathsep.join(map(str, folders)))
