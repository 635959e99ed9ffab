"""Huge pages: for the weights, and for an embedding's gradient."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from all_reduce_hbm.tp import pages
from support import taking

from .small import batch, small_pair

MIB = 1 << 20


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


@pytest.mark.parametrize("setting", ["[always] never", "[madvise] never", "always [never]"])
def test_only_whole_huge_pages_of_neighbouring_weights_are_collapsed(tmp_path, setting):
    memory = torch.empty(24 * MIB, dtype=torch.uint8)
    memory = memory[-memory.data_ptr() % (2 * MIB) :]
    spans = [(2.51, 4.5), (0.5, 2.5), (5, 7.9), (9, 15), (10, 11)]  # In MiB.
    weights = [memory[int(start * MIB) : int(stop * MIB)] for start, stop in spans]
    others = [torch.empty(8 * MIB, device="meta"), torch.eye(2).to_sparse()]
    (path := tmp_path / "enabled").write_text(setting)
    with mock.patch.object(pages, "_SETTING", path), mock.patch("ctypes.CDLL") as libc:
        pages.collapse(weights + others)
    calls = [call.args for call in libc().madvise.call_args_list]
    found = [((at.value - memory.data_ptr()) / MIB, size.value / MIB) for at, size, _ in calls]
    assert found == ([] if "[never]" in setting else [(2, 2), (10, 4)])


def test_a_collapsed_weight_keeps_its_address_and_its_values():
    weight = torch.arange(2 * MIB)
    address = weight.data_ptr()
    pages.collapse([weight])
    assert weight.data_ptr() == address
    assert torch.equal(weight, torch.arange(2 * MIB))


@taking("shm")
def collapsed_at_the_first_call():
    whole, sharded = small_pair()
    with mock.patch.object(pages, "collapse", wraps=pages.collapse) as collapse:
        for _ in range(2):
            assert_close(sharded(batch()), whole(batch()))
    assert collapse.call_count == 1


def test_a_models_weights_are_collapsed_once(on):
    on("shm", 2, collapsed_at_the_first_call)
