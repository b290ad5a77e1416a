import pytest
import torch
from support import DEVICE, assert_follows, assert_near, every_dtype, glu_formula, normal

import rowfuse
from rowfuse._ops import glu

every_activation = pytest.mark.parametrize(
    ("activation", "limit"),
    [("silu", None), ("gelu", None), ("gelu_tanh", None), ("clamped", 0.75)],
)
PARTS = {
    "gate_first": lambda x: x.chunk(2, -1),
    "up_first": lambda x: x.chunk(2, -1)[::-1],
    "alternate": lambda x: (x[..., ::2], x[..., 1::2]),
}


@every_dtype
@every_activation
@pytest.mark.parametrize("shape", [(2, 3, 40), (3, 131), (7,), (0, 8)])
def test_values_and_gradients(dtype, activation, limit, shape):
    [y] = assert_follows(
        lambda gate, up: rowfuse.glu(gate, up, activation, limit=limit),
        lambda gate, up: glu_formula(gate, up, activation, limit),
        *(normal(*shape, dtype=dtype, grad=True) for _ in range(2)),
    )
    assert y.dtype == dtype


@pytest.mark.fallback
@every_activation
@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 9), torch.float64), ((), torch.float32), ((3, 0), torch.float32)]
)
def test_pytorch_means_the_same(activation, limit, shape, dtype):
    assert_follows(
        lambda gate, up: rowfuse.glu(gate, up, activation, limit=limit),
        lambda gate, up: glu_formula(gate, up, activation, limit),
        *(normal(*shape, dtype=dtype, grad=True) for _ in range(2)),
    )


@pytest.mark.parametrize("order", PARTS)
@pytest.mark.parametrize("width", [2, 48, 70])
def test_parts_of_one_matrix(order, width):
    for function in (
        lambda x: rowfuse.glu(*PARTS[order](x)),
        lambda x: glu.apply(glu.GluSettings("silu", order=order), x, None),
    ):
        x = normal(2, 3, width, dtype=torch.bfloat16, grad=True)
        assert_follows(function, lambda x: glu_formula(*PARTS[order](x)), x)


def test_the_parts_keep_their_own_gradients():
    x, seen = normal(3, 16, grad=True), []
    gate, up = x.chunk(2, -1)
    y = rowfuse.glu(gate, up).sum()
    gate.retain_grad()
    up.register_hook(seen.append)
    y.backward(retain_graph=True)
    assert torch.equal(torch.cat([gate.grad, *seen], -1), x.grad)
    assert torch.equal(torch.cat(torch.autograd.grad(y, [gate, up]), -1), x.grad)


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.transpose(0, 2),
        lambda t: t[:, 1:, 1:],
        lambda t: t[:, :1],
        lambda t: t[0, :, ::3],
    ],
    ids=["transposed", "sliced", "one row each", "every third column"],
)
def test_views(view):
    assert_follows(
        lambda gate, up: rowfuse.glu(view(gate), view(up)),
        lambda gate, up: glu_formula(view(gate), view(up)),
        *(normal(2, 4, 9, grad=True) for _ in range(2)),
    )


@pytest.mark.parametrize("shape", [(8,), (3, 1), (2, 1, 8)])
def test_broadcasts_and_promotes_as_a_product_does(shape):
    gate, up = normal(3, 8, dtype=torch.bfloat16, grad=True), normal(*shape, grad=True)
    [y] = assert_follows(rowfuse.glu, glu_formula, gate, up)
    assert y.dtype == torch.float32


def test_a_scalar_does_not_widen_the_result():
    assert rowfuse.glu(normal(3, 8, dtype=torch.float16), normal()).dtype == torch.float16


def test_a_gate_of_zero():
    gate = torch.zeros(2, 1, device=DEVICE, requires_grad=True)
    up = torch.tensor([[2.0], [6.0]], device=DEVICE, requires_grad=True)
    rowfuse.glu(gate, up).sum().backward()
    assert_near(gate.grad, up.new_tensor([[1.0], [3.0]]))
    assert up.grad.tolist() == [[0], [0]]


@pytest.mark.parametrize(("activation", "value"), [("gelu", -0.004050), ("gelu_tanh", -0.003637)])
def test_which_gelu(activation, value):
    gate = torch.full((1, 8), -3.0, device=DEVICE)
    y = rowfuse.glu(gate, torch.ones_like(gate), activation)
    assert y[0].tolist() == pytest.approx([value] * 8, abs=2e-6)


@every_activation
def test_extreme_gates(activation, limit):
    gate = torch.tensor([-1e4, -100, -20, 0.75, 20, 100, 1e4], device=DEVICE, requires_grad=True)
    up = torch.full_like(gate, 0.5)
    y, expected = (
        rowfuse.glu(gate, up, activation, limit=limit),
        glu_formula(gate, up, activation, limit),
    )
    assert y.tolist() == pytest.approx(expected.tolist(), rel=1e-5, abs=1e-6)
    [slope] = torch.autograd.grad(y.sum(), gate)
    assert slope[[0, 1, 5, 6]].tolist() == pytest.approx(
        [0, 0] + [0 if limit else 0.5] * 2, abs=1e-6
    )


def test_the_bare_backward_can_make_the_product_again():
    gate, up, dy = normal(3, 40, grad=True), normal(3, 40, grad=True), normal(3, 40)
    expected = torch.autograd.grad(rowfuse.glu(gate, up), [gate, up], dy)
    settings = glu.GluSettings("silu")
    found = glu.backward(settings, gate, up, dy, dy)
    torch.testing.assert_close((*found, dy), (*expected, glu.forward(settings, gate, up)))


@every_dtype
def test_the_gradient_at_the_limit_is_that_of_pytorchs_clamp(dtype):
    values = torch.tensor([-7.5, -7, -6.5, 6.5, 7, 7.5], device=DEVICE, dtype=dtype)
    gate, up = (
        each.clone().requires_grad_() for each in torch.meshgrid(values, values, indexing="ij")
    )

    def formula(gate, up):
        gate = gate.clamp(max=7.0)
        return (up.clamp(-7.0, 7.0) + 1) * gate * torch.sigmoid(1.702 * gate)

    assert_follows(lambda *parts: rowfuse.glu(*parts, "clamped", limit=7.0), formula, gate, up)


@pytest.mark.parametrize(
    ("error", "name", "call"),
    [
        (TypeError, "gate", lambda x: rowfuse.glu([1.0], x)),
        (TypeError, "up", lambda x: rowfuse.glu(x, x.long())),
        (ValueError, "up", lambda x: rowfuse.glu(x, x[:, :4])),
        (ValueError, "activation", lambda x: rowfuse.glu(x, x, "relu")),
        (ValueError, "limit", lambda x: rowfuse.glu(x, x, "clamped")),
        (ValueError, "limit", lambda x: rowfuse.glu(x, x, limit=7.0)),
        (ValueError, "limit", lambda x: rowfuse.glu(x, x, "clamped", limit=float("nan"))),
        (ValueError, "sm_margin", lambda x: rowfuse.glu(x, x, sm_margin=-1)),
    ],
)
def test_errors(error, name, call):
    with pytest.raises(error, match=f"`{name}`"):
        call(normal(2, 8))
