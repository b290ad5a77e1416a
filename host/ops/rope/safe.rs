//! The builders of the rotations. Their optional operands come from the declarations in `raw`.

use super::raw;
use crate::safe::{Borrows, Call};
use rowfuse_runtime::{Element, View, ViewMut};

/// Rotary position embedding of the queries and the keys, with their norms if asked.
/// [`raw::Rope`] has the layouts.
///
/// ```
/// # use rowfuse::*;
/// # let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0))?;
/// // One token with one head, of which two columns turn by a right angle.
/// let q = Buffer::from_slice(&stream, &[1.0f32, 2.0, 3.0, 4.0])?;
/// let [cos, sin] = [0.0f32, 1.0].map(|value| Buffer::from_slice(&stream, &[value; 2]).unwrap());
/// let [mut turned, mut back] = [(); 2].map(|()| Buffer::<f32>::zeros(&stream, 4).unwrap());
/// let tables = [cos.view([1, 2])?, sin.view([1, 2])?];
///
/// Rope::new(1, q.view([1, 4])?, tables, turned.view_mut([1, 4])?).launch(&stream)?;
/// assert_eq!(turned.to_vec(&stream)?, [-2.0, 1.0, 3.0, 4.0]);
///
/// RopeBackward::new(1, turned.view([1, 4])?, tables, back.view_mut([1, 4])?).launch(&stream)?;
/// assert_eq!(back.to_vec(&stream)?, [1.0, 2.0, 3.0, 4.0]);
/// # Ok::<(), Error>(())
/// ```
pub type Rope<'a> = Call<'a, raw::Rope>;

impl<'a> Rope<'a> {
    /// `q` has `heads` rows for each token, in f32, f16 or bf16. The tables have that type or f32.
    pub fn new<T: Element, Table: Element>(
        heads: usize,
        q: View<'a, T>,
        [cos, sin]: [View<'a, Table>; 2],
        q_out: ViewMut<'a, T>,
    ) -> Self {
        let mut borrows = Borrows::on(q.device());
        let (cos, sin) = (borrows.add("cos", cos), borrows.add("sin", sin));
        let (q, q_out) = (borrows.add("q", q), borrows.add::<T, _>("q_out", q_out));
        let raw = raw::Rope::new(heads, q, cos, sin, q_out);
        Self { raw, borrows }
    }
}

/// The gradients of [`Rope`], whose example shows it. Those of the weights need a workspace, as in
/// [`NormBackward`](crate::NormBackward).
pub type RopeBackward<'a> = Call<'a, raw::RopeBackward>;

impl<'a> RopeBackward<'a> {
    /// `heads` and the tables are the forward's.
    pub fn new<T: Element, Table: Element>(
        heads: usize,
        dq_out: View<'a, T>,
        [cos, sin]: [View<'a, Table>; 2],
        dq: ViewMut<'a, T>,
    ) -> Self {
        let mut borrows = Borrows::on(dq_out.device());
        let (cos, sin) = (borrows.add("cos", cos), borrows.add("sin", sin));
        let (dq_out, dq) = (borrows.add("dq_out", dq_out), borrows.add::<T, _>("dq", dq));
        let raw = raw::RopeBackward::new(heads, dq_out, cos, sin, dq);
        Self { raw, borrows }
    }
}
