"""The embedding whose gradient lies in huge pages, against torch's."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from all_reduce_hbm.tp import pages


@pytest.mark.parametrize("padding", [None, 3])
def test_a_large_embedding_has_torchs_derivatives(padding):
    torch.manual_seed(0)
    weight, indices = torch.randn(20000, 64, requires_grad=True), torch.randint(8, (2, 9))
    several = torch.randn(2, 2, 9, 64)

    def derivatives(look_up):
        y = look_up(indices, weight, padding)
        (batched,) = torch.autograd.grad(y, weight, several, True, is_grads_batched=True)
        (first,) = torch.autograd.grad(y.square().sum(), weight, create_graph=True)
        return y, batched, first, torch.autograd.grad(first.square().sum(), weight)

    found, expected = derivatives(pages.embedding), derivatives(F.embedding)
    assert type(found[0].grad_fn) is not type(expected[0].grad_fn)
    assert_close(found, expected)
