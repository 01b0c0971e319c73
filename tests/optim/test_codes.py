"""What a value becomes on its way through an eight-bit code, and where the blocks lie."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from optfactory.optim import _codes, _moments
from optfactory.optim._blocks import decoded, encode_into, scales_shape
from tests.optim.cases import assert_same


def through_codes(values, key, noise=None):
    codes, scales = _moments.zeros(key, _moments._code_dtype(key), values).values()
    encode_into(key, codes, scales, values, noise)
    return decoded(key, codes, scales)


@pytest.mark.parametrize("key", ["exp_avg", "exp_avg_sq"])
@settings(max_examples=40)
@given(largest=st.integers(-90, 120), octaves=st.floats(0, 30), seed=st.integers(0, 99))
def test_every_element_is_exact_in_proportion_to_itself(key, largest, octaves, seed):
    generator = torch.Generator().manual_seed(seed)
    values = 2 ** (largest - octaves * torch.rand(2, 150, generator=generator))
    if key == "exp_avg":
        values *= torch.randn(2, 150, generator=generator).sign()
    found = through_codes(values, key)
    reach = (124 if key == "exp_avg" else 251) - 4  # The bits are only nearly a logarithm.
    per_octave = next((steps for steps in (32, 16, 8) if octaves * steps <= reach), 4)
    assert ((found - values).abs() <= values.abs() / (2 * per_octave)).all()
    assert_same(through_codes(found, key), found)


@settings(max_examples=40)
@given(size=st.integers(-110, 120), seed=st.integers(0, 99), share=st.sampled_from([0, 0x8000, 0xFFFF]))
def test_a_momentum_buffer_is_exact_in_proportion_to_its_block(size, seed, share):
    values = 2.0**size * torch.randn(3, 128, generator=torch.Generator().manual_seed(seed))
    values[0], values[1, 0] = 0, 0
    found = through_codes(values, "momentum_buffer", torch.full(values.shape, share, dtype=torch.int32))
    step = values.abs().amax(1, keepdim=True) / 126
    assert ((found - values).abs() <= (step / 2 if share == 0x8000 else step)).all()
    assert found[1, 0] == 0


@pytest.mark.parametrize(("key", "atol"), [("exp_avg", 0), ("exp_avg_sq", 0), ("momentum_buffer", 2e-6)])
def test_stochastic_rounding_has_no_bias(key, atol):
    values = torch.logspace(-4, 0, 64).expand(4096, 64)
    every_share = (torch.arange(4096, dtype=torch.int32) * 16 + 8)[:, None].expand(4096, 64)
    torch.testing.assert_close(
        through_codes(values, key, every_share).mean(0), values[0], rtol=1e-4, atol=atol
    )


@pytest.mark.parametrize(
    ("key", "codes", "scale", "values"),
    [
        ("exp_avg", [127, -110, 35, 0, -128], 0x3852, [3, -0.6875, 2**-10, 0, torch.nan]),
        ("exp_avg_sq", [254, 220, 70, 0, 255], 0x3851, [3, 0.6875, 2**-10, 0, torch.inf]),
        ("momentum_buffer", [127, -30, 0, -128], 0x3CC2, [3.007568359375, -0.71044921875, 0, torch.nan]),
    ],
)
def test_stored_codes_keep_their_meaning(key, codes, scale, values):
    codes = torch.tensor([codes], dtype=_moments._code_dtype(key))
    scales = torch.tensor([[scale]], dtype=torch.int16).view(torch.bfloat16)
    assert_same(decoded(key, codes, scales), torch.tensor([values]))


def test_out_of_reach_a_first_moment_vanishes_and_a_square_stays_above_its_value():
    values = torch.tensor([[1.0, 1e-30, 0.0, *[0.5] * 29]])
    assert through_codes(values, "exp_avg")[0, :3].tolist() == [1, 0, 0]
    _, tiny, zero = through_codes(values, "exp_avg_sq")[0, :3].tolist()
    assert tiny > 1e-30
    assert zero == 0


@pytest.mark.parametrize("kind", [_codes.SQUARE, _codes.SIGNED, _codes.LINEAR])
@pytest.mark.parametrize("share", [0, 0xFFFF])
def test_the_short_forms_agree_with_the_general_ones_wherever_they_are_allowed(kind, share):
    """Each block is a 1 and one other value, from far below the block's floor to not finite."""
    sizes = torch.cat([2 ** torch.arange(-140, 4, 1 / 16), torch.tensor([0, torch.inf, torch.nan])])
    others = torch.cat([sizes, -sizes])
    values = torch.stack([others, torch.ones_like(others)])
    scale = _codes.choose_scale(_codes.upper_bound(values).amax(0), _codes.lower_bound(values).amin(0), kind)
    noise = torch.full_like(scale, share)
    codes = _codes.encode(values, scale, noise, kind)

    smallest, largest = _codes.ordinary_size(values, kind).aminmax(dim=0)
    allowed = _codes.has_ordinary_values(largest, smallest, scale, kind)
    assert allowed[(others > 1e-9) & others.isfinite()].all()
    assert_same(_codes.encode_ordinary(values, scale, noise, kind)[:, allowed], codes[:, allowed])

    allowed = _codes.is_ordinary(codes, kind)
    assert allowed[1].all()
    assert_same(
        _codes.decode_ordinary(codes, scale, kind)[allowed], _codes.decode(codes, scale, kind)[allowed]
    )


@pytest.mark.parametrize(
    ("shape", "scales"),
    [
        ((7, 128), (7, 1)),
        ((7, 129), (7, 2)),
        ((8, 16, 3, 3), (8, 2)),
        ((4, 6, 200), (4, 6, 2)),
        ((1000,), None),
        ((1000, 8), None),
        ((), None),
    ],
)
def test_blocks_never_cross_an_index_of_dimension_0(shape, scales):
    assert scales_shape(shape) == scales
