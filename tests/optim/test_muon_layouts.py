"""However a weight is stored and split, DecoupledMuon finds its matrices."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.optim.test_muon import exact, first_update, random


@settings(max_examples=60)
@given(
    layout=st.sampled_from(["out_in", "in_out", "experts_out_in", "experts_in_out"]),
    sizes=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    inputs=st.lists(st.integers(1, 5), min_size=1, max_size=4),
    adjust_lr_fn=st.sampled_from(["original", "match_rms_adamw"]),
)
def test_each_matrix_of_a_weight_is_its_own(layout, sizes, inputs, adjust_lr_fn):
    grad = random((3 if "experts" in layout else 1, sum(sizes), *inputs), dtype=torch.float64)
    expected = torch.stack(
        [torch.cat([exact(part, adjust_lr_fn) for part in expert.flatten(1).split(sizes)]) for expert in grad]
    ).view_as(grad)

    def stored(tensor):
        tensor = tensor.transpose(1, 2) if layout.endswith("in_out") else tensor
        return (tensor if "experts" in layout else tensor[0]).contiguous()

    split = len(sizes) if len(set(sizes)) == 1 else sizes
    found = first_update(stored(grad), layout=layout, split=split, adjust_lr_fn=adjust_lr_fn)
    torch.testing.assert_close(found, stored(expected))
