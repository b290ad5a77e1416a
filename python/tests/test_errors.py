"""A bad argument raises an ordinary exception that names it, and changes nothing."""

import math

import pytest
import torch
from support import indices, needs_gpu, normal

import rowfuse


def good_arguments(function, inplace):
    arguments = {"input": normal(4, 8)}
    if function is not rowfuse.rms_norm_fp8:
        arguments["inplace"] = inplace
    if function is rowfuse.cross_entropy:
        return arguments | {"target": indices(8, 4)}
    return arguments | {"normalized_shape": (8,)}


NORM_CASES = [
    ("input", lambda: [1.0], TypeError),
    ("input", lambda: indices(8, 4, 8), TypeError),
    ("normalized_shape", lambda: (4,), ValueError),
    ("normalized_shape", lambda: (), ValueError),
    ("normalized_shape", lambda: (1, 4, 8), ValueError),
    ("normalized_shape", lambda: 8, TypeError),
    ("weight", lambda: normal(7), ValueError),
    ("weight", lambda: normal(2, 4), ValueError),
    ("weight", lambda: normal(2, 8), ValueError),
    ("weight", lambda: indices(8, 8), TypeError),
    ("weight", lambda: 1e-5, TypeError),
    ("weight", lambda: normal(8).to("meta"), ValueError),
    ("weight", lambda: normal(8).to_sparse(), ValueError),
    ("bias", lambda: normal(9), ValueError),
    ("weight_offset", lambda: "1", TypeError),
    ("residual", lambda: normal(8, 4), ValueError),
    ("eps", lambda: "0.1", TypeError),
    ("weight_offset", lambda: None, TypeError),
    ("sm_margin", lambda: -1, ValueError),
    ("sm_margin", lambda: None, ValueError),
    ("sm_margin", lambda: 100_000, ValueError),
    ("rounding", lambda: "gemma", ValueError),
]
FP8_CASES = [
    ("dtype", lambda: torch.float16, TypeError),
    ("scale", lambda: 2.0, TypeError),
    ("scale", lambda: normal(4), ValueError),
    ("amax", lambda: normal(dtype=torch.bfloat16), TypeError),
]
LOSS_CASES = [
    ("input", lambda: normal(), ValueError),
    ("input", lambda: indices(8, 4, 8), TypeError),
    ("target", lambda: [1, 2, 3, 4], TypeError),
    ("target", lambda: indices(8, 5), ValueError),
    ("target", lambda: indices(8, 2, 2), ValueError),
    ("target", lambda: normal(4), ValueError),
    ("target", lambda: indices(8, 4).short(), TypeError),
    ("target", lambda: indices(8, 4).to("meta"), ValueError),
    ("weight", lambda: normal(4), ValueError),
    ("reduction", lambda: "average", ValueError),
    ("label_smoothing", lambda: 1.5, ValueError),
    ("label_smoothing", lambda: None, TypeError),
    ("ignore_index", lambda: None, TypeError),
    ("ignore_index", lambda: 1.5, TypeError),
    ("ignore_index", lambda: 2**63, ValueError),
    ("z_loss", lambda: None, TypeError),
    ("softcap", lambda: "30", TypeError),
    ("sm_margin", lambda: -1, ValueError),
    ("sm_margin", lambda: 100_000, ValueError),
    ("z_loss", lambda: math.nan, ValueError),
    ("softcap", lambda: 0.0, ValueError),
    ("bad_target", lambda: normal(), TypeError),
]
NORMS = rowfuse.rms_norm, rowfuse.layer_norm, rowfuse.rms_norm_fp8
CASES = [
    *((function, *case) for function in NORMS for case in NORM_CASES),
    *((rowfuse.rms_norm_fp8, *case) for case in FP8_CASES),
    *((rowfuse.cross_entropy, *case) for case in LOSS_CASES),
]


@pytest.mark.parametrize(("function", "name", "value", "error"), CASES)
@pytest.mark.parametrize("inplace", [False, True])
def test_the_bad_argument_is_named(function, name, value, error, inplace):
    arguments = good_arguments(function, inplace)
    x, before = arguments["input"], arguments["input"].clone()
    with pytest.raises(error, match=f"`{name}`"):
        function(**arguments | {name: value()})
    assert torch.equal(x, before)


def test_what_cannot_be_overwritten():
    with pytest.raises(TypeError, match="`residual`"):
        rowfuse.rms_norm(normal(4, 8), (8,), residual=normal(4, 8, dtype=torch.half), inplace=True)
    with pytest.raises(ValueError, match="`input` overlaps"):
        rowfuse.rms_norm(normal(8).expand(4, 8), (8,), inplace=True)


def test_empty_rows_have_no_dynamic_scale():
    with pytest.raises(ValueError, match="`input` has empty rows"):
        rowfuse.rms_norm_fp8(normal(2, 0), (0,))


def freed(like, offset):
    flat = like.new_zeros(like.numel() + offset)
    view = flat[offset:].view(like.shape)
    flat.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize("offset", [0, 16])
@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        *((norm, name, lambda: normal(8)) for norm in NORMS for name in ("weight", "bias")),
        *((norm, name, lambda: normal(4, 8)) for norm in NORMS for name in ("input", "residual")),
        (rowfuse.rms_norm, "weight", lambda: normal(8, dtype=torch.half)),
        (rowfuse.rms_norm_fp8, "amax", normal),
        (rowfuse.cross_entropy, "input", lambda: normal(4, 8)),
        (rowfuse.cross_entropy, "target", lambda: indices(8, 4)),
        (rowfuse.cross_entropy, "weight", lambda: normal(8)),
    ],
)
def test_freed_storage(function, name, value, offset):
    with pytest.raises(ValueError, match=f"`{name}` has no memory"):
        function(**good_arguments(function, False) | {name: freed(value(), offset)})


def test_a_weight_that_is_freed_before_the_backward():
    flat = normal(24)
    y = rowfuse.rms_norm(normal(4, 8, grad=True), (8,), flat[16:])
    flat.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="`weight` has no memory"):
        y.sum().backward()


@needs_gpu
def test_a_weight_left_on_the_cpu():
    with pytest.raises(ValueError, match="`weight` is on cpu, but `input` is on cuda"):
        rowfuse.rms_norm(normal(4, 8), (8,), torch.ones(8))
