"""The loss, the log-probabilities and the head, of `DTensor`s. Each check takes a mesh."""

import math
from functools import partial

import pytest
import torch
from ranks import P, R, S, Spread, collectives, compare
from support import DEVICE, DTYPES, indices, normal, stops_at_a_bad_target
from torch.distributed.tensor import DTensor

import rowfuse
from rowfuse._core import class_shards
from rowfuse._ops import head as heads
from rowfuse._ops.cross_entropy import LossSettings

EVERY_TERM = {"label_smoothing": 0.2, "z_loss": 0.01, "softcap": 3.0}
REDUCTIONS = ("mean", "sum", "none")


def tensor(values, **keywords):
    return torch.tensor(values, device=DEVICE, **keywords)


def targets(classes, *shape):
    """The first is ignored, so that ranks count different numbers."""
    target = indices(classes, *shape)
    target.view(-1)[:3] = tensor([-100, 0, classes - 1])
    return target


def class_weights(classes):
    return torch.rand(classes, device=DEVICE) + 0.1


def the_stated_cases(pair):
    logits = Spread(tensor([[math.log(5), 0, 0, 0]], requires_grad=True), S(1)).on(pair)
    loss = rowfuse.cross_entropy(logits, tensor([0]), label_smoothing=0.5)
    loss.backward()
    assert loss.to_local().item() == pytest.approx(1.073543, abs=1e-6)
    assert logits.grad.to_local().abs().max() < 1e-6

    with collectives(pair, 0):
        loss = rowfuse.cross_entropy(Spread(tensor([[0.0] * 4]), R).on(pair), tensor([0]))
    assert loss.to_local().item() == pytest.approx(1.386294, abs=1e-6)

    logits = Spread(tensor([[17.0, 0]], requires_grad=True), S(1)).on(pair)
    loss = rowfuse.cross_entropy(logits, tensor([0]))
    loss.backward()
    log_prob = rowfuse.log_probs(logits, tensor([0])).log_prob
    for small in (loss, logits.grad, log_prob):
        assert small.to_local().abs().item() == pytest.approx(4.139938e-8, rel=1e-5)


def loss_by_class(mesh):
    # Two classes leave a third rank none.
    for classes, dtype in zip((2, 37, 64), DTYPES, strict=True):
        logits, target = (
            Spread(normal(6, classes, dtype=dtype, grad=True), S(1)),
            targets(classes, 6),
        )
        for reduction in REDUCTIONS:
            for options in ({}, {**EVERY_TERM, "weight": class_weights(classes)}):
                loss = partial(rowfuse.cross_entropy, reduction=reduction, **options)
                results, gradients = compare(mesh, loss, logits, target, forward=1)
                assert (results[0].placements, gradients[0].placements) == ((R,), (S(1),))

    logits, target = Spread(normal(2, 11, 3, grad=True), S(1)), targets(11, 2, 3).clamp(min=0).int()
    for options in (
        {"ignore_index": 10, "label_smoothing": 1.0, "inplace": True},
        {"reduction": "sum", "divisor": tensor(7), "weight": class_weights(11)},
    ):
        compare(
            mesh, partial(rowfuse.cross_entropy, **options), logits, Spread(target, R), forward=1
        )
    for rows in (0, 3):
        ignored = torch.full((rows,), -100, device=DEVICE)
        logits = Spread(normal(rows, 5, grad=True), S(1))
        compare(mesh, rowfuse.cross_entropy, logits, ignored, forward=min(rows, 1))


def log_probs_by_class(mesh):
    for classes, dtype in zip((2, 37, 64), DTYPES, strict=True):
        logits = Spread(normal(2, 3, classes, dtype=dtype, grad=True), S(2))
        for options in ({}, {"temperature": 0.7, "softcap": 2.0}):
            log_probs = partial(rowfuse.log_probs, **options)
            compare(mesh, log_probs, logits, targets(classes, 2, 3), forward=1)

    # The cap rounds the last row's logits to a tie, which they are not.
    rows = tensor([[0.0, 2, 1, 2, 0, 2]] * 3 + [[50, 0, 0, 0, 0, 60]])
    log_probs = partial(rowfuse.log_probs, softcap=1.0)
    results, _ = compare(mesh, log_probs, Spread(rows, S(1)), tensor([1, 3, 5, 5]), forward=1)
    assert results[2].to_local().tolist() == [True, False, False, True]


def extreme_rows(mesh):
    masked, huge = [-math.inf] * 4, [2.0**27] * 6
    rows = [
        ([*masked, 1, 0], 5),
        ([*masked, 1, 0], 0),
        ([0, 1, *[-3e38] * 4], 1),
        (huge, 2),
        ([math.nan, 0, 0, 0, 0, 0], 5),
        ([math.nan, 0, 0, 0, 0, 0], -100),
        *(([0] * 6, bad) for bad in (6, -1, 2**32 + 1)),
    ]
    logits = Spread(tensor([row for row, _ in rows], requires_grad=True), S(1))
    target, flag = tensor([each for _, each in rows]), tensor(0, dtype=torch.int32)
    flagged = partial(rowfuse.cross_entropy, reduction="none", bad_target=flag.clone())
    compare(mesh, flagged, logits, target, forward=1)
    compare(mesh, rowfuse.log_probs, Spread(logits.tensor[:6], S(1)), target[:6], forward=1)
    for function in (rowfuse.cross_entropy, rowfuse.log_probs):
        with stops_at_a_bad_target():
            function(logits.on(mesh), target)
    for count, is_bad in ((6, 0), (7, 1)):
        some = Spread(logits.tensor[:count], S(1)).on(mesh)
        rowfuse.cross_entropy(some, Spread(target[:count], R).on(mesh), bad_target=flag)
        assert flag.item() == is_bad


def uneven_shards_without_a_shape(mesh):
    """Each rank takes the others' shards to be as wide as its own."""
    if mesh.size() == 1:
        return
    local, target = normal(4, 3 if mesh.get_local_rank() == 0 else 2), tensor([0, 1, 2, 3])
    logits = DTensor.from_local(local, mesh, [S(1)])
    weight, x = DTensor.from_local(local.t(), mesh, [S(0)]), Spread(normal(4, 4), R).on(mesh)
    for call in (
        partial(rowfuse.cross_entropy, logits),
        partial(rowfuse.log_probs, logits),
        partial(rowfuse.linear_cross_entropy, x, weight),
        partial(rowfuse.linear_log_probs, x, weight),
    ):
        # On a GPU, a rank that has met its own layout before would stop its device.
        class_shards._AGREED.clear()
        with pytest.raises(ValueError, match="disagree on the number of classes"):
            call(target)


def head_with_an_adapter(mesh):
    def loss(x, weight, low_input, low_weight):
        head = heads.checked_head(x, weight, None, 0.5, 3, (low_input, low_weight))
        return heads.head_loss(
            head, tensor([0, 8, 3, -100, 5]), LossSettings("mean", -100, 0.0, 0.0, None)
        )

    shapes = ((5, 4), R), ((9, 4), S(0)), ((5, 2), R), ((9, 2), S(0))
    compare(mesh, loss, *(Spread(normal(*it, grad=True), on) for it, on in shapes), forward=2)


def logits_by_row(mesh):
    # Two samples leave a third rank none.
    logits, target = normal(2, 9, 5, grad=True), targets(9, 2, 5)
    for dim, target_placement in ((0, S(0)), (2, R)):
        for reduction, count in zip(REDUCTIONS, (2, 1, 0), strict=True):
            loss = partial(rowfuse.cross_entropy, weight=class_weights(9), reduction=reduction)
            spread = Spread(logits, S(dim)), Spread(target, target_placement)
            compare(mesh, loss, *spread, forward=count)
    compare(mesh, rowfuse.cross_entropy, Spread(logits, R), target)
    compare(mesh, rowfuse.cross_entropy, Spread(logits, P), target, forward=1)
    compare(mesh, rowfuse.log_probs, Spread(normal(2, 5, 9, grad=True), S(1)), target)


def head_loss(input, matrix, bias, target, **options):
    return rowfuse.linear_cross_entropy(input, matrix, target, linear_bias=bias, **options)


def head_log_probs(input, matrix, bias, target, **options):
    return rowfuse.linear_log_probs(input, matrix, target, linear_bias=bias, **options)


def head_of(classes, placements, dtype=torch.float32, grad=True):
    shapes = (2, 5, 8), (classes, 8), (classes,)
    tensors = [normal(*shape, dtype=dtype, grad=grad) for shape in shapes]
    return *map(Spread, tensors, placements), targets(classes, 2, 5)


def head_by_class(mesh):
    for classes, dtype in zip((2, 37, 64), DTYPES, strict=True):
        head = head_of(classes, (R, S(0), S(0)), dtype)
        _, gradients = compare(mesh, head_loss, *head, forward=1)
        assert [each.placements for each in gradients] == [(P,), (S(0),), (S(0),)]
        # A shard's product may round a logit the other way.
        log_probs = partial(head_log_probs, chunk_rows=4, temperature=2.0)
        compare(mesh, log_probs, *head, forward=1, rounded_to=dtype)

    head, frozen = (head_of(13, (R, S(0), S(0)), grad=grad) for grad in (True, False))
    loss = partial(head_loss, chunk_rows=4, logit_scale=0.5, weight=class_weights(13), **EVERY_TERM)
    compare(mesh, loss, *head, forward=3)
    compare(mesh, loss, *frozen, forward=1)
    compare(mesh, partial(loss, reduction="none", skip_ignored=True), *head, forward=1)
    compare(mesh, head_loss, *head[:3], torch.full_like(head[3], -100), forward=1)
    # The tokens are gathered, and their gradient is scattered.
    compare(mesh, head_loss, *head_of(13, (S(1), S(0), S(0))), forward=2, backward=1)
    compare(mesh, head_loss, *head_of(13, (S(0), R, R)), forward=2)

    input, weight, bias = (each.on(mesh) for each in head[:3])
    total = loss(input, weight, bias, head[3])
    first, second = (torch.autograd.grad(total, weight, retain_graph=True)[0] for _ in range(2))
    torch.testing.assert_close(first.to_local(), second.to_local())


def logits_on_a_grid(grid):
    logits, target = normal(5, 7, grad=True), targets(7, 5)
    loss = partial(rowfuse.cross_entropy, weight=class_weights(7), **EVERY_TERM)
    for placements, exchanges, sums in (
        ([S(0), S(1)], 1, 2),
        ([S(1), R], 1, 0),
        ([S(1), S(1)], 2, 0),
        ([S(0), S(0)], 0, 4),
    ):
        compare(grid, loss, Spread(logits, placements), target, forward=exchanges + sums)
        compare(grid, rowfuse.log_probs, Spread(logits, placements), target, forward=exchanges)
    head = head_of(13, ([S(0), R], [R, S(0)], [R, S(0)]))
    compare(grid, head_loss, *head, forward=3)
    compare(grid, head_log_probs, *head, forward=1)


def what_is_refused(pair):
    logits, target = Spread(normal(3, 4, grad=True), S(1)).on(pair), targets(4, 3)
    with pytest.raises(RuntimeError, match="cannot be batched or differentiated"):
        torch.autograd.grad(rowfuse.cross_entropy(logits, target), logits, create_graph=True)
    changing = logits * 1
    loss = rowfuse.cross_entropy(changing, target)
    changing.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    local = normal(3, 1 + 2 * pair.get_local_rank())
    miscut = type(logits).from_local(local, pair, [S(1)], shape=logits.shape, stride=(4, 1))
    with pytest.raises(ValueError, match="shard would have 2"):
        rowfuse.log_probs(miscut, target)
    # Under FSDP2 each rank has its own tokens, and to take them for replicas would be wrong.
    with pytest.raises(RuntimeError, match=r"mixed torch.Tensor and DTensor"):
        rowfuse.linear_cross_entropy(normal(3, 8), Spread(normal(4, 8), S(0)).on(pair), target)


def compiled_logits(pair):
    def losses(logits, input, weight, target):
        return (
            rowfuse.cross_entropy(logits, target),
            rowfuse.log_probs(logits, target).entropy,
            rowfuse.linear_cross_entropy(input, weight, target),
        )

    compiled = torch.compile(losses, backend="aot_eager", fullgraph=True)
    shapes = {(4, 7): S(1), (4, 8): R, (7, 8): S(0)}
    spread = [Spread(normal(*shape, grad=True), placement) for shape, placement in shapes.items()]

    def either(*arguments):
        return (losses if type(arguments[0]) is torch.Tensor else compiled)(*arguments)

    compare(pair, either, *spread, targets(7, 4), forward=3)


ON_ANY_LINE = (
    uneven_shards_without_a_shape,
    head_with_an_adapter,
    loss_by_class,
    log_probs_by_class,
    extreme_rows,
    logits_by_row,
    head_by_class,
)
ON_A_PAIR = (the_stated_cases, what_is_refused, compiled_logits)
ON_A_GRID = (logits_on_a_grid,)
