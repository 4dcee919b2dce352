"""A script: translates copies of CUDA sources to HIP, in place, with torch's own translator.

Arguments: TORCH_FOLDER FILE... -- INCLUDE_DIR...
"""

import importlib
import os
import shutil
import sys


def main(torch_folder: str, *words: str) -> None:
    cut = words.index("--")
    files = [os.path.abspath(word) for word in words[:cut]]
    folders = [os.path.abspath(word) for word in words[cut + 1 :]]
    # As a package of its own, it is spared the seconds that importing torch takes.
    sys.path[0] = os.path.dirname(torch_folder)
    sys.path.append(os.path.join(torch_folder, "utils"))
    results = importlib.import_module("hipify.hipify_python").hipify(
        project_directory=os.getcwd(),
        output_directory=os.getcwd(),
        header_include_dirs=folders,
        extra_files=files,
        show_progress=False,
        is_pytorch_extension=True,
        hipify_extra_files_only=True,
    )
    for file in files:  # it writes each under a new name
        translated = results[file].hipified_path if file in results else None
        if translated and translated != file:
            shutil.copyfile(translated, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
