//! The builder of a divergence. Its optional operands come from the declaration in `raw`.

pub use super::settings::DivergenceOptions;

use super::raw;
use crate::safe::{Borrows, Call};
use rowfuse_runtime::{Element, View, ViewMut};

/// Each row's KL or Jensen-Shannon divergence between a student and a teacher, and if asked its gradient.
///
/// ```
/// # use rowfuse::*;
/// # let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0))?;
/// let mut student = Buffer::from_slice(&stream, &[0f32, 0.0])?;
/// let teacher = Buffer::from_slice(&stream, &[3f32.ln(), 0.0])?;
/// let mut divergence = Buffer::zeros(&stream, 1)?;
///
/// Divergence::in_place(student.view_mut([1, 2])?, teacher.view([1, 2])?, &mut divergence)
///     .launch(&stream)?;
/// assert!((divergence.to_vec(&stream)?[0] - 0.130812).abs() < 1e-6);
/// assert!((student.to_vec(&stream)?[1] - 0.25).abs() < 1e-6);
/// # Ok::<(), Error>(())
/// ```
pub type Divergence<'a> = Call<'a, raw::Divergence>;

impl<'a> Divergence<'a> {
    /// `student` is f32, f16 or bf16, and `teacher` has that type or f32.
    pub fn new<T: Element, Teacher: Element>(
        student: View<'a, T>,
        teacher: View<'a, Teacher>,
        divergence: impl Into<ViewMut<'a, f32>>,
    ) -> Self {
        let mut borrows = Borrows::on(student.device());
        let raw = raw::Divergence::new(
            borrows.add("student", student),
            borrows.add("teacher", teacher),
            borrows.add::<f32, _>("divergence", divergence.into()),
        );
        Self { raw, borrows }
    }

    /// The same, with the gradient written over `student`.
    pub fn in_place<T: Element, Teacher: Element>(
        student: ViewMut<'a, T>,
        teacher: View<'a, Teacher>,
        divergence: impl Into<ViewMut<'a, f32>>,
    ) -> Self {
        let mut call = Self::new::<T, Teacher>(student.into(), teacher, divergence);
        call.raw.gradient = Some(call.raw.student);
        call
    }
}
