import torch
from torch_neuronx.utils import PLATFORM

from ...kernel import Kernel

MIB = 2**20


def _check(lnc, lhs, rhs, tp_degree, num_groups):
    (rows, inner), columns = lhs.shape, rhs.shape[1]
    assert PLATFORM.startswith("trn2"), "written for trn2"
    assert (len(rhs), rhs.dtype) == (inner, lhs.dtype)
    assert tp_degree % 2 == 0
    assert lnc == 2, "untried"
    assert tp_degree in (4, 8, 16), "untried"
    assert rows % 4 == 0, "the rows are divided among two cores and two channels"
    # The real kernel checks none of the rest. It rounds up to whole tiles and reads past the end.
    for length, tile in ((rows // 4, 128), (inner, 128), (columns, 512)):
        assert length <= tile or length % tile == 0, "a partial tile"
    left, right = (rows // 4 * inner * lhs.dtype.itemsize, rhs.numel() * rhs.dtype.itemsize)
    assert right <= 8 * MIB, "untried: rhs does not stay in SBUF"
    assert left + right <= 12 * MIB, "untried: lhs does not stay in SBUF"
    return [[group * tp_degree + rank for rank in range(tp_degree)] for group in range(num_groups)]


def _product(xs, place, rhs):
    """[ranks, cores, channels, rows, columns]"""
    product = (torch.cat(xs).float() @ rhs.float()).to(rhs.dtype)
    return product.view(len(xs), 2, 2, -1, rhs.shape[1])


allgather_compute_matmul = Kernel("allgather_compute_matmul", _check, _product)
