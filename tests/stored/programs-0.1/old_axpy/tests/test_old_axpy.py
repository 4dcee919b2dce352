import torch

import opdock
from old_axpy import examples, op, reference


def test_the_kernel_matches_the_reference():
    device = opdock.get_accelerator().torch_device()
    loaded = opdock.ops.load(op.name, device)
    assert loaded.native, loaded.reason
    for arguments in examples(device):
        result = loaded.kernel(*arguments)  # never the reference
        torch.testing.assert_close(result, reference(*arguments))
        torch.testing.assert_close(op(*arguments), result)
