"""PyInstaller finds this file by its name, and reads the lists that it defines."""

from PyInstaller.utils.hooks import copy_metadata  # type: ignore[import-untyped]

from opdock._pyinstaller import contents, installed_entries

entries = installed_entries()
hiddenimports, datas = contents(entries)
for distribution in sorted({entry.distribution for entry in entries}):
    datas += copy_metadata(distribution)

# Large and optional. A program that uses one imports it itself, and so still gets it.
excludedimports = [
    *("accelerate", "deepspeed", "modal", "pytest"),
    *("ray", "safetensors", "transformers", "triton"),
]
