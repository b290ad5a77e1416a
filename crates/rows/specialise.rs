//! Lets an entry take some of its arguments for granted.
//!
//! A body takes its options at run time. A specialised entry overwrites some of them with constants
//! before it calls the body, and the compiler drops the branches that cannot be taken. The host picks
//! an entry only if they have those values already, so this changes the speed and never the result.

use crate::{Precision, RowForm};

/// What an entry takes for granted of its `Args`. It must fix the same values on the host and the GPU.
pub trait Form<Args> {
    /// Passes each such value to `entry`.
    fn apply(self, args: &mut Args, entry: &mut Specialiser);
}

/// Compares values on the host, and overwrites them on the GPU. Safe code never sees one changed.
pub struct Specialiser {
    pub(crate) precision: Precision,
    pub(crate) overwrites: bool,
    pub(crate) rows: Option<RowForm>,
    fits: bool,
}

impl Specialiser {
    /// One that only compares, for an entry of this element type.
    #[inline(always)]
    pub fn comparing(precision: Precision) -> Self {
        Self {
            precision,
            overwrites: false,
            rows: None,
            fits: true,
        }
    }

    /// # Safety
    /// The same calls on the same values have left a comparing one that [fits](Self::fits).
    #[inline(always)]
    pub unsafe fn overwriting(precision: Precision) -> Self {
        Self {
            overwrites: true,
            ..Self::comparing(precision)
        }
    }

    /// Whether every value was as the entry takes it.
    #[inline(always)]
    pub fn fits(&self) -> bool {
        self.fits
    }

    /// The entry takes a hint, which changes no result, to be `value` whatever it is.
    #[inline(always)]
    pub fn ignore(&mut self, hint: &mut bool, value: bool) {
        if self.overwrites {
            *hint = value;
        }
    }

    /// The entry takes `field` to be `value`.
    #[inline(always)]
    pub fn fix<T: PartialEq>(&mut self, field: &mut T, value: T) {
        match self.overwrites {
            true => *field = value,
            false => self.fits &= *field == value,
        }
    }

    /// The same if there is a value.
    #[inline(always)]
    pub fn fix_some<T: PartialEq>(&mut self, field: &mut T, value: Option<T>) {
        if let Some(value) = value {
            self.fix(field, value);
        }
    }
}
