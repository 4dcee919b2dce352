import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import init_device_mesh

import opdock.distributed


@pytest.fixture(scope="session")
def mesh():
    assert opdock.distributed.init() == opdock.distributed.init() == torch.device("cpu")
    assert (dist.get_backend(), dist.get_world_size()) == ("gloo", 2)
    yield init_device_mesh("cpu", (2,))
    dist.barrier()
    dist.destroy_process_group()
