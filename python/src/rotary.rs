//! Reads the lazy heads that a model gives its rotary function, for `_patch/rotary.py`.

use crate::{
    dlpack::Memory,
    layout,
    lazy::{self, Lazy},
    lookup::{Object, attribute, imported},
    module::Norm,
    route::{self, Heads},
    torch,
};
use pyo3::{
    intern,
    prelude::*,
    types::{PyDict, PyTuple},
};

type Tensors<'py> = Vec<Object<'py>>;

/// The three or four tensors among the arguments, and the `arguments` of their `Call`.
#[pyfunction]
pub fn rotary_arguments<'py>(
    arguments: Bound<'py, PyTuple>,
    keywords: Bound<'py, PyDict>,
) -> PyResult<Option<(Tensors<'py>, Bound<'py, PyTuple>)>> {
    let py = arguments.py();
    let tensor = imported!(py, "torch", "Tensor");
    let is_constant = imported!(py, "rowfuse._core.observing", "is_constant");
    let (mut tensors, mut places) = (Vec::new(), Vec::new());
    for each in arguments.iter().chain(keywords.iter().map(|it| it.1)) {
        if lazy::is_lazy(&each)? || each.is_instance(tensor)? {
            tensors.push(each);
            places.push(tensor.clone());
        } else if each.is_exact_instance_of::<PyTuple>()
            && let Ok((cos, sin)) = each.extract::<(Object, Object)>()
            && cos.is_instance(tensor)?
            && sin.is_instance(tensor)?
        {
            tensors.extend([cos, sin]);
            places.push((tensor, tensor).into_pyobject(py)?.into_any());
        } else if is_constant.call1((&each,))?.is_truthy()? {
            places.push(each);
        } else {
            return Ok(None);
        }
    }
    let places = PyTuple::new(py, places)?;
    Ok(matches!(tensors.len(), 3 | 4).then_some((tensors, places)))
}

/// Whether all are views or norms of the results of one group of linears.
#[pyfunction]
pub fn are_of_one_node(heads: Tensors) -> PyResult<bool> {
    let mut groups = Vec::new();
    for mut each in heads {
        while let Some(lazy) = lazy::view(&each)?.or(lazy::normed(&each)?)
            && Lazy::computed(&lazy).is_none()
        {
            each = Lazy::operand(&lazy, 0)?;
        }
        if !each.is_exact_instance(imported!(each.py(), "rowfuse._patch.chains", "Linear")) {
            return Ok(false);
        }
        groups.push(attribute!(each, "group"));
    }
    Ok(groups.iter().all(|it| it.is(&groups[0])))
}

/// Their norm, and the transposes since then. It is empty if anything else sees one of those.
#[pyfunction]
pub fn up_to_its_norm(mut heads: Object<'_>) -> PyResult<Vec<Bound<'_, Lazy>>> {
    let mut chain = Vec::new();
    while let Some(transpose) = private_transpose(&heads)? {
        heads = Lazy::operand(&transpose, 0)?;
        chain.insert(0, transpose);
    }
    let Some(normed) = lazy::normed(&heads)?.filter(is_private) else {
        return Ok(Vec::new());
    };
    chain.insert(0, normed);
    Ok(chain)
}

fn is_private(value: &Bound<Lazy>) -> bool {
    value.borrow().is_only_for(1, 0)
}

/// A `View` by that method, which nothing else sees, and the method's arguments.
fn private_view<'py>(
    value: &Object<'py>,
    method: &Object<'py>,
) -> PyResult<Option<(Bound<'py, Lazy>, Object<'py>)>> {
    match lazy::view(value)?.filter(is_private) {
        Some(view) if Lazy::operand(&view, 1)?.eq(method)? => {
            let arguments = Lazy::operand(&view, 2)?;
            Ok(Some((view, arguments)))
        }
        _ => Ok(None),
    }
}

/// One that swaps dimensions 1 and 2.
fn private_transpose<'py>(value: &Object<'py>) -> PyResult<Option<Bound<'py, Lazy>>> {
    let found = private_view(value, intern!(value.py(), "transpose"))?;
    let swaps = |dimensions: &Object| matches!(dimensions.extract(), Ok((1i64, 2i64) | (2, 1)));
    Ok(found.and_then(|(view, dimensions)| swaps(&dimensions).then_some(view)))
}

/// `rows.view(B, S, -1, D).transpose(1, 2)`, perhaps with a norm after either step.
struct Side<'py> {
    rows: Object<'py>,
    heads: Heads,
    normed: Option<Bound<'py, Lazy>>,
    views: [Bound<'py, Lazy>; 2],
}

impl<'py> Side<'py> {
    fn of(heads: &Object<'py>) -> PyResult<Option<Self>> {
        let mut normed = None;
        let mut past_a_norm = |value: Object<'py>| match lazy::normed(&value)? {
            Some(it) if normed.is_none() && is_private(&it) && it.borrow().owns_input => {
                Lazy::operand(normed.insert(it), 0)
            }
            _ => Ok(value),
        };
        // The results lie by token, as a norm after the transpose may not leave them.
        let keeps_layout = imported!(heads.py(), "rowfuse._patch.norms.forward", "keeps_layout");
        if let Some(last) = lazy::normed(heads)?.filter(is_private)
            && !keeps_layout
                .call1((Lazy::operand(&last, 1)?,))?
                .is_truthy()?
        {
            return Ok(None);
        }
        let Some(transpose) = private_transpose(&past_a_norm(heads.clone())?)? else {
            return Ok(None);
        };
        let source = past_a_norm(Lazy::operand(&transpose, 0)?)?;
        let Some((view, mut sizes)) = private_view(&source, intern!(heads.py(), "view"))? else {
            return Ok(None);
        };
        if sizes.len()? == 1 {
            sizes = sizes.get_item(0)?;
        }
        let rows = lazy::force(Lazy::operand(&view, 0)?)?;
        if !torch::is_of_no_subclass(&rows)? {
            return Ok(None);
        }
        let memory = Memory::of(&rows)?;
        let (Some([batches, tokens, width]), Ok((b, s, count, size @ 1..))) = (
            route::shape(&memory),
            sizes.extract::<(usize, usize, isize, usize)>(),
        ) else {
            return Ok(None);
        };
        let fits = (b, s) == (batches, tokens)
            && width % size == 0
            && [-1, (width / size) as isize].contains(&count)
            && layout::is_contiguous(&memory.dimensions);
        Ok(fits.then_some(Self {
            rows,
            heads: (memory.dtype, [batches, width / size, tokens, size]),
            normed,
            views: [view, transpose],
        }))
    }
}

/// The rotated q and k, or None unless they are the usual split of the rows that one node gives.
/// Then no view of those rows is made, each of which would take longer than the kernel.
///
/// `proof` gives the function's `Rotation` for some ranks.
#[pyfunction]
pub fn rotate_rows<'py>(
    scope: Object<'py>,
    proof: Object<'py>,
    tensors: [Object<'py>; 4],
) -> PyResult<Option<Object<'py>>> {
    let (py, [q, k, cos, sin]) = (scope.py(), tensors);
    let (Some(q), Some(k)) = (Side::of(&q)?, Side::of(&k)?) else {
        return Ok(None);
    };
    let (dtype, [batches, heads, tokens, size]) = (attribute!(q.rows, "dtype"), q.heads.1);
    let norm_of = |it: &Bound<'py, Lazy>| Norm::of(&Lazy::operand(it, 1)?, size, &dtype);
    let (weights, numbers) = match (&q.normed, &k.normed) {
        (None, None) => (
            [(); 2].map(|()| py.None().into_bound(py)),
            (0.0, 0.0, false),
        ),
        (Some(q), Some(k)) => match (norm_of(q)?, norm_of(k)?) {
            (Some(q), Some(k)) if !q.centred && !k.centred && q.numbers == k.numbers => {
                ([q.weight, k.weight], q.numbers)
            }
            _ => return Ok(None),
        },
        _ => return Ok(None),
    };
    let [q_weight, k_weight] = &weights;
    let inputs = (&q.rows, &k.rows, &cos, &sin, q_weight, k_weight).into_pyobject(py)?;
    let allows_a_node = intern!(py, "allows_a_node");
    let allowed = attribute!(scope, "run").call_method1(allows_a_node, (&inputs,))?;
    if !allowed.is_truthy()? || !(0.0..=f32::MAX.into()).contains(&numbers.0) {
        return Ok(None);
    }
    let Some(width) = route::rope_width(q.heads, k.heads, [&cos, &sin, q_weight, k_weight])? else {
        return Ok(None);
    };
    let rotation = proof.call1((4, 3, true))?;
    let is_usual = intern!(py, "is_usual");
    let case = (&dtype, &cos, &sin, width == size);
    if !rotation.is_instance_of::<PyTuple>()
        || !rotation.call_method1(is_usual, case)?.is_truthy()?
    {
        return Ok(None);
    }
    let (site, (eps, offset, is_llama)) = (attribute!(scope, "site"), numbers);
    let interleaved = attribute!(rotation, "pairs").eq(intern!(py, "neighbours"))?;
    let (invariant, margin) = (
        attribute!(site, "batch_invariant"),
        attribute!(site, "sm_margin"),
    );
    let settings = (
        heads,
        interleaved,
        eps,
        offset,
        is_llama,
        invariant,
        margin,
        size,
    );
    let apply = imported!(py, "rowfuse._ops.rope_of_rows", "apply");
    let results = apply.call1((settings, (batches, tokens, k.heads.1[1]), inputs))?;
    for side in [q, k] {
        for view in side.views {
            view.borrow_mut().is_absorbed = true;
        }
        if let Some(normed) = side.normed {
            normed.call_method0(intern!(py, "ran"))?;
        }
    }
    Ok(Some(results))
}
