"""Small extensions that include no slow header."""

import ctypes
import itertools
import shutil

import opdock
from support.programs import script

#: nvcc, ninja, the shell or the loader would each misread some of this.
ODD = "a b$(touch RAN)`touch RAN`'\";,:=#é"

_numbers = itertools.count()


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def returning(path, expression, before=""):
    return write(path, f'{before}\nextern "C" long value() {{ return {expression}; }}\n')


def new_name():
    return f"tiny{next(_numbers)}"


def load(sources, name="tiny", **options):
    return opdock.load_extension(name, sources, is_python_module=False, **options)


def value(sources, **options):
    return ctypes.CDLL(load(sources, **options)).value()


def counting_compiler(folder, flags=""):
    """A g++ with a log of the sources that it compiled, and a function that counts them."""
    log = write(folder / "compiles.log", "")
    body = f"""
        case " $* " in *" -c "*) echo >>'{log}';; esac
        exec {shutil.which("g++")} {flags} "$@"
    """
    return script(folder / "counting-g++", body), lambda: log.read_text().count("\n")
