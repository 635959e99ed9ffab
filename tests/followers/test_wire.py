"""Tensors of any layout and size arrive as they were sent."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from all_reduce_hbm.followers import wire

TENSORS = {
    "scalar": torch.tensor(3),
    "empty": torch.zeros(2, 0),
    "bool": torch.tensor([True, False, True]),
    "strided": torch.arange(24.0).view(2, 3, 4).bfloat16()[:, 1:].mT,
    "expanded": torch.tensor([7]).expand(3, 1),
    "with a gradient": torch.ones(3, requires_grad=True) * 2,
    "large": torch.arange(1 << 19),
}


@pytest.mark.parametrize("name", TENSORS)
def test_a_tensor_arrives(name):
    ours, theirs = socket.socketpair()
    theirs.settimeout(30)
    with ThreadPoolExecutor(1) as thread, ours, theirs:
        thread.submit(wire.send, ours, wire.pack({"x": TENSORS[name]}))
        assert_close(wire.unpack(wire.receive(theirs)), {"x": TENSORS[name]}, atol=0, rtol=0)
