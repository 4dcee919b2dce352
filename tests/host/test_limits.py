import os

import pytest
import torch

from opdock import host
from opdock.host import _limits

MIB = 1 << 20
LAYOUTS = {
    "v2, limited by an ancestor": {
        "proc/self/cgroup": "0::/pod/job",
        "cgroup/pod/cpu.max": "150000 100000",
        "cgroup/pod/memory.max": f"{512 * MIB}",
        "cgroup/pod/memory.current": f"{200 * MIB}",
        "cgroup/pod/memory.stat": f"anon 1\ninactive_file {100 * MIB}",
        "cgroup/pod/job/cpu.max": "max 100000",
        "cgroup/pod/job/memory.max": "max",
    },
    "v1, in a container that sees its group as the root": {
        "proc/self/cgroup": "3:cpu,cpuacct:/docker/\udcff\n2:memory:/docker/x",
        "cgroup/cpu/cpu.cfs_quota_us": "200000",
        "cgroup/cpu/cpu.cfs_period_us": "100000",
        "cgroup/memory/memory.limit_in_bytes": f"{512 * MIB}",
        "cgroup/memory/memory.usage_in_bytes": f"{100 * MIB}",
    },
}


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.setattr(_limits, "PROC", str(tmp_path / "proc"))
    monkeypatch.setattr(_limits, "CGROUPS", str(tmp_path / "cgroup"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(96)))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(os.fsencode(text + "\n"))

    return write


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_container_limits_cores_and_memory(system, layout):
    system(LAYOUTS[layout])
    assert host.usable_cores() == 2
    assert (host.total_memory(), host.available_memory()) == (512 * MIB, 412 * MIB)


def test_without_limits_the_hardware_counts(system):
    system(
        {
            "proc/self/cgroup": "1:cpu:/",
            "proc/meminfo": "MemAvailable:   2048 kB",
            "cgroup/cpu/cpu.cfs_quota_us": "-1",
            "cgroup/cpu/cpu.cfs_period_us": "100000",
        }
    )
    assert (host.usable_cores(), host.available_memory()) == (96, 2 * MIB)


def test_the_real_affinity_mask_reaches_the_probe(site):
    site.run("""
        import os, opdock
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        assert opdock.get_accelerator("cpu").devices[0].cores == 1
    """)


def test_the_torch_build_is_what_torch_says():
    build = host.torch_build()
    assert (build.version, build.cuda, build.hip) == (
        torch.__version__,
        torch.version.cuda,
        torch.version.hip,
    )
