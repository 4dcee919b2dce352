import subprocess


def test_of_several_runtimes_in_a_process_torchs_is_used(site, tmp_path):
    """Another package may bring a copy of its own, before torch or after it."""

    def library(path, source, *links):
        path.parent.mkdir(exist_ok=True)
        command = ["g++", "-shared", "-fPIC", "-o", path, "-Wl,--no-as-needed", *links, "-xc", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        return str(path)

    earlier, torchs, later = (
        library(tmp_path / name / "libamdhip64.so", f'char* hipGetErrorName() {{return "{name}";}}')
        for name in ("earlier", "torch", "later")
    )
    c10 = library(tmp_path / "torch/libc10_hip.so", "", torchs)
    site.run(f"""
        import ctypes, opdock_rocm
        loaded = [ctypes.CDLL(path) for path in {[earlier, c10, later]!r}]
        assert opdock_rocm.opdock_gpu_driver().library.hipGetErrorName(0) == b"torch"
    """)
