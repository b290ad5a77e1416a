"""cuDNN through its graph interface, with the first plan that its heuristic offers."""

from functools import cache
from typing import Any

import torch

from ..cells import Cell, Inputs
from ..job import Job, Outputs, neutral_affine, weight_like_x

Shape = tuple[int, int]


def graph(cell: Cell, inputs: Inputs) -> Job:
    built, device = _build(cell), inputs.x.device
    # With an f32 weight beside a 16-bit x, cuDNN picks a far slower kernel.
    weight, notes = weight_like_x(inputs)
    tensors = {"x": inputs.x, "weight": weight, "eps": torch.full((1, 1, 1, 1), cell.eps)}
    if cell.kind == "ln_fwd":
        tensors["weight"], tensors["bias"], notes = neutral_affine(inputs, cell.dtype)
    elif cell.kind == "fp8":
        tensors["scale"] = inputs.scale
    elif cell.kind == "bwd":
        tensors["dy"] = inputs.dy
        tensors["rstd"] = torch.rsqrt(inputs.x.float().square().mean(1) + cell.eps)
    outputs = {
        name: torch.zeros(shape, dtype=dtype, device=device)
        for name, (shape, dtype) in built.outputs.items()
    }
    bindings = {node: (tensors | outputs)[name] for name, node in built.nodes.items()}
    workspace_bytes = max(16, built.graph.get_workspace_size())
    workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=device)

    def run() -> Outputs:
        built.graph.execute(bindings, workspace, handle=_handle())
        return outputs

    return Job(run, notes)


class _Graph:
    """A cuDNN graph with named ends. cuDNN sees a matrix as images of one pixel."""

    def __init__(self) -> None:
        import cudnn

        f32 = cudnn.data_type.FLOAT
        self.graph = cudnn.pygraph(
            handle=_handle(), intermediate_data_type=f32, compute_data_type=f32
        )
        self.nodes: dict[str, Any] = {}
        self.outputs: dict[str, tuple[Shape, torch.dtype]] = {}

    def input(self, name: str, shape: Shape, dtype: torch.dtype, **options: bool) -> Any:
        dim, stride = self._layout(shape)
        node = self.graph.tensor(name=name, dim=dim, stride=stride, data_type=dtype, **options)
        self.nodes[name] = node
        return node

    def output(self, name: str, node: Any, shape: Shape, dtype: torch.dtype) -> None:
        dim, stride = self._layout(shape)
        node.set_output(True).set_dim(dim).set_stride(stride).set_data_type(dtype)
        self.nodes[name], self.outputs[name] = node, (shape, dtype)

    @staticmethod
    def _layout(shape: Shape) -> tuple[list[int], list[int]]:
        rows, columns = shape
        return [rows, columns, 1, 1], [columns, 1, columns, columns]


def _handle() -> Any:
    return _handle_of(torch.cuda.current_stream().cuda_stream)


@cache
def _handle_of(stream: int) -> Any:
    import cudnn

    handle = cudnn.create_handle()
    cudnn.set_stream(handle=handle, stream=stream)
    return handle


@cache
def _build(cell: Cell) -> _Graph:
    import cudnn

    built = _Graph()
    x = built.input("x", (cell.rows, cell.columns), cell.dtype)
    weight = built.input("weight", (1, cell.columns), cell.dtype)
    add_operation = _add_backward if cell.kind == "bwd" else _add_forward
    add_operation(built, cell, x, weight)
    built.graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    return built


def _add_backward(built: _Graph, cell: Cell, x: Any, weight: Any) -> None:
    dy = built.input("dy", (cell.rows, cell.columns), cell.dtype)
    rstd = built.input("rstd", (cell.rows, 1), torch.float32)
    dx, dweight, _ = built.graph.rmsnorm_backward(
        grad=dy, input=x, scale=weight, inv_variance=rstd, has_dbias=False
    )
    built.output("dx", dx, (cell.rows, cell.columns), cell.dtype)
    built.output("dweight", dweight, (1, cell.columns), cell.dtype)


def _add_forward(built: _Graph, cell: Cell, x: Any, weight: Any) -> None:
    import cudnn

    matrix, scalar, phases = (cell.rows, cell.columns), (1, 1), cudnn.norm_forward_phase
    operands = {
        "norm_forward_phase": phases.TRAINING if cell.stores_rstd else phases.INFERENCE,
        "input": x,
        "scale": weight,
        "epsilon": built.input("eps", scalar, torch.float32, is_pass_by_value=True),
    }
    if cell.kind == "ln_fwd":
        bias = built.input("bias", (1, cell.columns), cell.dtype)
        y, *_ = built.graph.layernorm(bias=bias, **operands)
    else:
        y, rstd = built.graph.rmsnorm(**operands)
        if cell.stores_rstd:
            built.output("rstd", rstd, (cell.rows, 1), torch.float32)
    if cell.kind != "fp8":
        built.output("y", y, matrix, cell.dtype)
        return
    y.set_output(False).set_data_type(cudnn.data_type.FLOAT)
    scaled = built.graph.mul(a=y, b=built.input("scale", scalar, torch.float32))
    built.output("y", scaled, matrix, torch.float8_e4m3fn)
    amax = built.graph.reduction(input=y, mode=cudnn.reduction_mode.AMAX)
    built.output("amax", amax, scalar, torch.float32)
