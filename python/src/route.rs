//! Whether a call can go straight to the kernels. Python would take several times as long to tell.

use crate::{
    dlpack::{Memory, Place, surely_has_memory},
    layout::{self, Dimension},
    lookup::{Object, attribute},
    torch,
};
use pyo3::{
    intern,
    prelude::*,
    types::{PyList, PyTuple},
};
use rowfuse::DType;

pub const UNRECORDED: u8 = 1;
pub const RECORDED: u8 = 2;
/// The values in 16 bytes. TMA takes rows that are a multiple of that apart.
const PACKET: usize = 8;

/// 0 unless nothing watches, all are `None` or plain tensors, and the first has elements of a
/// device and type that the kernels take. Otherwise 2 if autograd must record the call, and else 1.
#[pyfunction]
pub fn directness(tensors: &Bound<PyTuple>, simulates: bool) -> PyResult<u8> {
    let tensors: Vec<_> = tensors.iter().collect();
    way(&tensors.iter().collect::<Vec<_>>(), simulates)
}

pub fn way(tensors: &[&Object], simulates: bool) -> PyResult<u8> {
    let [first, ..] = tensors else { return Ok(0) };
    let py = first.py();
    if !torch::is_of_no_subclass(first)? || torch::is_watched(py)? {
        return Ok(0);
    }
    let Memory {
        place,
        dtype,
        dimensions,
        ..
    } = Memory::of(first)?;
    if !(matches!(place, Place::Cuda(_)) || (simulates && place == Place::Cpu))
        || !matches!(dtype, Some(DType::F32 | DType::F16 | DType::Bf16))
        || layout::len(&dimensions) == 0
    {
        return Ok(0);
    }
    let (may_record, mut records) = (torch::is_grad_enabled(py)?, false);
    for tensor in tensors.iter().filter(|it| !it.is_none()) {
        let says = |method| tensor.call_method0(method)?.is_truthy();
        if !torch::is_of_no_subclass(tensor)?
            || says(intern!(py, "is_neg"))?
            || (!surely_has_memory(tensor)? && says(intern!(py, "_is_zerotensor"))?)
        {
            return Ok(0);
        }
        if may_record && !records {
            records = attribute!(tensor, "requires_grad").is_truthy()?;
        }
    }
    Ok(if records { RECORDED } else { UNRECORDED })
}

/// Of plain tensors: whether `row` has the sizes at the end of `input`,
/// and the others are `None` or have its dtype or f32, and the sizes of a row or of all of it.
pub fn are_companions(
    input: &Object,
    row: &Object,
    of_a_row: &[&Object],
    of_all: &Object,
) -> PyResult<bool> {
    let row = match (row.cast::<PyTuple>(), row.cast::<PyList>()) {
        (Ok(tuple), _) => tuple.clone(),
        (_, Ok(list)) => list.to_tuple(),
        _ => return Ok(false),
    };
    let input = Memory::of(input)?;
    let (_, columns) = layout::split(&input.dimensions, row.len());
    let given = row.iter_borrowed().map(|it| it.extract().ok());
    if row.is_empty() || !given.eq(sizes(columns).map(Some)) {
        return Ok(false);
    }
    for (tensors, shape) in [(of_a_row, columns), (&[of_all], &input.dimensions)] {
        for tensor in tensors.iter().filter(|it| !it.is_none()) {
            let memory = Memory::of(tensor)?;
            if !goes_with(&memory, input.dtype) || !sizes(&memory.dimensions).eq(sizes(shape)) {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

/// The `directness` of `(q, k, cos, sin, q_weight, k_weight)` if one launch of `rope` takes them as
/// they are, and else 0.
#[pyfunction]
pub fn rope_directness(tensors: [Object; 6], simulates: bool) -> PyResult<u8> {
    let way = way(&tensors.each_ref(), simulates)?;
    let [q, k, cos, sin, q_weight, k_weight] = &tensors;
    if way == 0 || k.is_none() {
        return Ok(0);
    }
    let (q, k) = (Memory::of(q)?, Memory::of(k)?);
    let (Some(q_sizes), Some(k_sizes)) = (shape(&q), shape(&k)) else {
        return Ok(0);
    };
    let others = [cos, sin, q_weight, k_weight];
    let width = rope_width((q.dtype, q_sizes), (k.dtype, k_sizes), others)?;
    Ok(if width.is_some() { way } else { 0 })
}

/// Their type, and `[B, heads, S, D]`.
pub type Heads = (Option<DType>, [usize; 4]);

/// How many columns turn, if one launch takes the heads with these plain tables and weights.
pub fn rope_width(q: Heads, k: Heads, others: [&Object; 4]) -> PyResult<Option<usize>> {
    let ([cos, sin, q_weight, k_weight], (dtype, [batches, _, tokens, size])) = (others, q);
    if cos.is_none() || sin.is_none() || q_weight.is_none() != k_weight.is_none() {
        return Ok(None);
    }
    let cos = Memory::of(cos)?;
    let Some([table_batches, _, width]) = shape(&cos) else {
        return Ok(None);
    };
    let are_alike = |one: Memory, other: Memory, expected: &[usize]| {
        let has_shape = |it: &Memory| sizes(&it.dimensions).eq(expected.iter().copied());
        has_shape(&one) && has_shape(&other) && one.dtype == other.dtype && goes_with(&one, dtype)
    };
    let fits = k == (dtype, [batches, k.1[1].max(1), tokens, size])
        && [1, batches].contains(&table_batches)
        && (1..=size).contains(&width)
        && width % 2 == 0
        && are_alike(cos, Memory::of(sin)?, &[table_batches, tokens, width])
        && (q_weight.is_none() || are_alike(Memory::of(q_weight)?, Memory::of(k_weight)?, &[size]));
    Ok(fits.then_some(width))
}

/// The `directness` of a linear's tensors if the kernel takes them as they are, and else 0.
#[pyfunction]
pub fn linear_directness(x: Object, weight: Object, bias: Object, simulates: bool) -> PyResult<u8> {
    let way = way(&[&x, &weight, &bias], simulates)?;
    if way == 0 || weight.is_none() || torch::is_autocast(x.py())? {
        return Ok(0);
    }
    let (x, weight) = (Memory::of(&x)?, Memory::of(&weight)?);
    let Some([columns, width]) = shape(&weight) else {
        return Ok(0);
    };
    let bias = (!bias.is_none()).then(|| Memory::of(&bias)).transpose()?;
    let fits = x.dtype != Some(DType::F32)
        && weight.dtype == x.dtype
        && (columns | width) % PACKET == 0
        && sizes(&x.dimensions).last() == Some(width)
        && layout::is_contiguous(&x.dimensions)
        && layout::is_contiguous(&weight.dimensions)
        && bias.is_none_or(|it| it.dtype == x.dtype && shape(&it) == Some([columns]));
    Ok(if fits { way } else { 0 })
}

/// The rows of `x` and the multiplications of its linears, or zeros unless one product can read the
/// weights as they lie, joined at multiples of `joint`.
#[pyfunction]
pub fn joined_work(x: Object, weights: Vec<Object>, joint: usize) -> PyResult<(usize, usize)> {
    let (mut outputs, mut width) = (0, None);
    for weight in &weights {
        let weight = Memory::of(weight)?;
        let [(rows, stride), (columns, 1)] = weight.dimensions[..] else {
            return Ok((0, 0));
        };
        let fits = matches!(weight.dtype, Some(DType::F16 | DType::Bf16))
            && weight.address % 16 == 0
            && (rows | columns | stride as usize).is_multiple_of(PACKET)
            && rows > 0
            && stride > 0
            && *width.get_or_insert(columns) == columns
            && outputs % joint == 0;
        if !fits || weights.len() > 3 {
            return Ok((0, 0));
        }
        outputs += rows;
    }
    let rows = layout::len(layout::split(&Memory::of(&x)?.dimensions, 1).0);
    Ok((rows, rows.saturating_mul(outputs * width.unwrap_or(0))))
}

fn goes_with(companion: &Memory, input: Option<DType>) -> bool {
    companion.dtype == input || companion.dtype == Some(DType::F32)
}

pub fn shape<const RANK: usize>(tensor: &Memory) -> Option<[usize; RANK]> {
    let dimensions: &[Dimension; RANK] = tensor.dimensions.as_slice().try_into().ok()?;
    Some(dimensions.map(|(size, _)| size))
}

fn sizes(dimensions: &[Dimension]) -> impl Iterator<Item = usize> {
    dimensions.iter().map(|(size, _)| *size)
}
