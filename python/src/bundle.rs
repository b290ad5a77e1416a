//! Saved-tensor hooks by which all that one call of a block saves is one entry of its checkpoint.
//!
//! PyTorch's own hooks take longer over each tensor than a launch does. So they get only a token.
//! The first forward leaves an empty slot for each tensor. Unpacking the token starts the second
//! forward, which fills the slots, and gives its own token with the last, so that it may stop there.

use crate::lookup::{Object, attribute, imported};
use pyo3::{intern, prelude::*, sync::PyOnceLock, types::PyString};
use std::sync::{
    Arc, Mutex, MutexGuard, PoisonError, Weak,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

/// A tensor from each second forward and its version then, by the address of that one's token.
type Recomputed = Mutex<Vec<(usize, (Py<PyAny>, u64))>>;

/// What autograd keeps in a tensor's place. When it lets go, so does this.
#[pyclass(frozen)]
struct Slot(Arc<Recomputed>);

/// All that a second forward knows of the first.
#[pyclass(frozen)]
#[derive(Default)]
pub struct Slots {
    /// Each one's shape, dtype and device, and its slot.
    each: Mutex<Vec<(Py<PyAny>, Weak<Recomputed>)>>,
    is_complete: AtomicBool,
}

#[pymethods]
impl Slots {
    #[new]
    fn new() -> Self {
        Self::default()
    }
}

enum Turn {
    First {
        /// What the checkpoint made of the token.
        packed: PyOnceLock<Py<PyAny>>,
        /// The token that each backward got back.
        tokens: Mutex<Vec<(Py<PyAny>, Py<PyAny>)>>,
    },
    Second {
        token: Py<PyAny>,
        count: AtomicUsize,
    },
}

/// It is the pack hook itself.
#[pyclass(frozen)]
pub struct Bundle {
    /// `outer_pack`, without its wrapper.
    pub checkpoints_pack: Py<PyAny>,
    outer_pack: Py<PyAny>,
    outer_unpack: Py<PyAny>,
    slots: Py<Slots>,
    checks_forms: bool,
    turn: Turn,
}

#[pymethods]
impl Bundle {
    #[new]
    fn new(
        checkpoints_pack: Object,
        outer: (Py<PyAny>, Py<PyAny>),
        slots: Py<Slots>,
        is_second: bool,
        checks_forms: bool,
    ) -> PyResult<Self> {
        let turn = match is_second {
            true => Turn::Second {
                token: new_token(checkpoints_pack.py())?.unbind(),
                count: AtomicUsize::new(0),
            },
            false => Turn::First {
                packed: PyOnceLock::new(),
                tokens: Mutex::default(),
            },
        };
        Ok(Self {
            checkpoints_pack: checkpoints_pack.unbind(),
            outer_pack: outer.0,
            outer_unpack: outer.1,
            slots,
            checks_forms,
            turn,
        })
    }

    fn open(this: &Bound<Self>) -> PyResult<()> {
        let (py, bundle) = (this.py(), this.get());
        let unpack = match bundle.turn {
            Turn::First { .. } => attribute!(this, "unpack"),
            Turn::Second { .. } => bundle.outer_unpack.bind(py).clone(),
        };
        let push = imported!(
            py,
            "torch._C._autograd",
            "_push_saved_tensors_default_hooks"
        );
        push.call1((this, unpack)).map(drop)
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        if let Turn::First { .. } = self.turn {
            self.slots.get().is_complete.store(true, Relaxed);
        }
        let pop = imported!(py, "torch._C._autograd", "_pop_saved_tensors_default_hooks");
        pop.call0().map(drop)
    }

    fn __call__<'py>(&self, tensor: Object<'py>) -> PyResult<Object<'py>> {
        let py = tensor.py();
        match &self.turn {
            Turn::First { packed, .. } => {
                packed.get_or_try_init(py, || self.outer_pack.call1(py, (new_token(py)?,)))?;
                let (form, slot) = (self.form(&tensor)?.unbind(), Arc::default());
                lock(&self.slots.get().each).push((form, Arc::downgrade(&slot)));
                Ok(Bound::new(py, Slot(slot))?.into_any())
            }
            Turn::Second { token, count } => self.fill(tensor, count.fetch_add(1, Relaxed), token),
        }
    }

    fn unpack(&self, slot: &Bound<Slot>) -> PyResult<Py<PyAny>> {
        let (py, token) = (slot.py(), self.token_of_this_backward(slot.py())?);
        let (tensor, version) = take(&slot.get().0, &token).ok_or_else(|| {
            let reason = "Unpack is being triggered for a tensor that was already unpacked once. \
                If you are calling ctx.saved_tensors in backward, make sure to do so only once.";
            checkpoint_error(py, reason)
        })?;
        // An input that a hook has restored may have another version than it had. That is no write,
        // so it gets a new counter.
        let tensor = tensor.into_bound(py);
        match version != 0 && version_of(&tensor)? == version {
            true => Ok(attribute!(tensor, "data").unbind()),
            false => Ok(tensor.unbind()),
        }
    }

    /// A nested checkpoint reads the attributes of the hook around it.
    fn __getattr__<'py>(&self, name: &Bound<'py, PyString>) -> PyResult<Object<'py>> {
        self.outer_pack.bind(name.py()).getattr(name)
    }
}

impl Bundle {
    fn form<'py>(&self, tensor: &Object<'py>) -> PyResult<Object<'py>> {
        let py = tensor.py();
        if !self.checks_forms {
            return Ok(py.None().into_bound(py));
        }
        let (shape, dtype) = (attribute!(tensor, "shape"), attribute!(tensor, "dtype"));
        let form = (shape, dtype, attribute!(tensor, "device"));
        Ok(form.into_pyobject(py)?.into_any())
    }

    fn fill<'py>(&self, x: Object<'py>, place: usize, token: &Py<PyAny>) -> PyResult<Object<'py>> {
        let (py, slots) = (x.py(), self.slots.get());
        let x = match attribute!(x, "requires_grad").is_truthy()? {
            true => x.call_method0(intern!(py, "detach"))?,
            false => x,
        };
        let (found, count) = {
            let each = lock(&slots.each);
            let found = each.get(place);
            let found = found.map(|(form, slot)| (form.clone_ref(py), slot.upgrade()));
            (found, each.len())
        };
        let Some((expected, slot)) = found else {
            // A backward inside the first forward needs only what has been saved so far.
            let reason = "trying to save more tensors during recomputation than during the \
                original forward pass.";
            return match slots.is_complete.load(Relaxed) {
                true => Err(checkpoint_error(py, reason)),
                false => Ok(x),
            };
        };
        if let Some(slot) = slot {
            let form = self.form(&x)?;
            if form.ne(&expected)? {
                let reason = format!(
                    "Recomputed values have different metadata than during the forward pass: \
                    {expected} was saved, and {form} was recomputed."
                );
                return Err(checkpoint_error(py, &reason));
            }
            // An earlier token may have had this address.
            drop(take(&slot, token));
            let recomputed = (x.clone().unbind(), version_of(&x)?);
            lock(&slot).push((token.as_ptr().addr(), recomputed));
        }
        if place + 1 == count {
            self.outer_pack.call1(py, (token,))?;
        }
        Ok(x)
    }

    /// As in PyTorch, each backward or group of them recomputes once, and so does each access
    /// outside any.
    fn token_of_this_backward(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let Turn::First { packed, tokens } = &self.turn else {
            return Err(checkpoint_error(py, "a second forward has no slots."));
        };
        let recompute = || self.outer_unpack.call1(py, (packed.get(py),));
        let mut backward = imported!(py, "torch._C", "_get_graph_exec_group").call0()?;
        if backward.is_none() {
            backward = imported!(py, "torch._C", "_current_graph_task_id").call0()?;
            if backward.eq(-1)? {
                return recompute();
            }
        }
        for (known, token) in lock(tokens).iter().rev() {
            if backward.eq(known)? {
                return Ok(token.clone_ref(py));
            }
        }
        let token = recompute()?;
        lock(tokens).push((backward.unbind(), token.clone_ref(py)));
        Ok(token)
    }
}

fn new_token(py: Python<'_>) -> PyResult<Object<'_>> {
    imported!(py, "rowfuse._core.autograd", "NO_MEMORY").call_method0(intern!(py, "detach"))
}

/// Only a plain tensor has one that can be replaced.
fn version_of(tensor: &Object) -> PyResult<u64> {
    match tensor.is_exact_instance(imported!(tensor.py(), "torch", "Tensor")) {
        true => Ok(attribute!(tensor, "_version").extract()?),
        false => Ok(0),
    }
}

fn take(slot: &Recomputed, token: &Py<PyAny>) -> Option<(Py<PyAny>, u64)> {
    let mut each = lock(slot);
    let place = each.iter().position(|it| it.0 == token.as_ptr().addr())?;
    Some(each.swap_remove(place).1)
}

/// Nothing that could release the GIL may run while the guard lives, as freeing a tensor does.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn checkpoint_error(py: Python<'_>, reason: &str) -> PyErr {
    let make = || {
        let kind = imported!(py, "torch.utils.checkpoint", "CheckpointError");
        kind.call1((format!("torch.utils.checkpoint: {reason}"),))
    };
    make().map_or_else(|error| error, PyErr::from_value)
}
