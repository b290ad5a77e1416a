//! What the norms' entries take for granted.

pub mod backward;
pub mod forward;

/// The weight's offset where there is none. Adding -0 changes no value, so the compiler can drop it,
/// which it cannot with +0.
pub const NO_OFFSET: f32 = -0.0;
