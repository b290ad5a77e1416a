//! To come.
use crate::spec::Kind;
pub static KINDS: &[Kind] = &[];
