"""The quick look at tensors' memory must agree with torch, or else give up."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from optfactory.optim import DecoupledLionW
from optfactory.optim._batch import _irregularity
from optfactory.optim._kernels.layout import locate
from tests.optim.cases import parameters, set_grads

F32, BF16 = torch.float32, torch.bfloat16


def test_a_step_is_located_at_once_unless_the_reference_takes_it(device):
    params = parameters(device=device)
    set_grads(params, 0)
    for backend in ("auto", "reference"):
        optimizer = DecoupledLionW(params, backend=backend)
        (batch,) = optimizer._gather(optimizer.param_groups[0])
        assert (batch.memory is None) == (backend == "reference")


@st.composite
def rows(draw):
    """Three tensors, most of them of one shape and layout: permuted, with gaps or overlapping."""

    def layout():
        shape = draw(st.lists(st.integers(1, 3), max_size=4))
        order = draw(st.permutations(range(len(shape))))
        dense = torch.empty_permuted(shape, order).stride()
        return shape, [draw(st.sampled_from([stride] * 9 + [0, 1, 3, 2 * stride])) for stride in dense]

    usual = layout()
    return [
        torch.empty(400, dtype=draw(st.sampled_from([F32, BF16]))).as_strided(
            *(usual if draw(st.integers(0, 9)) else layout()), draw(st.integers(0, 3))
        )
        for _ in range(3)
    ]


@given(rows())
def test_the_quick_look_agrees_with_torch_on_any_layout(row):
    memory = locate([[tensor] for tensor in row])
    if memory is not None:
        assert _irregularity(row) is None or all(tensor.is_contiguous() for tensor in row)
        assert memory[:, 0].tolist() == [row[1].numel(), *(tensor.data_ptr() for tensor in row)]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda t: t.to("meta"),
        lambda t: t.to_sparse(),
        lambda t: t.view(2, 2).to_sparse_csr(),
        lambda t: t.as_subclass(type("Subclass", (torch.Tensor,), {})),
        lambda t: t._neg_view(),
        lambda t: t.half(),
        lambda t: t.int(),
        lambda t: torch._efficientzerotensor(t.shape),
    ],
    ids=["meta", "sparse", "csr", "subclass", "negated", "float16", "int32", "no memory"],
)
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_the_quick_look_gives_up_quietly_on_what_no_kernel_takes(spoil):
    grads, weights = ([torch.ones(4), torch.ones(4)] for _ in range(2))
    assert locate([grads, weights]) is not None
    assert locate([[grads[0], spoil(grads[1])], weights]) is None
