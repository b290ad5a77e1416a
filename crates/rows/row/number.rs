//! The view of one value whose type is known only at run time.

use crate::Float;
use rowfuse_device::{global, hint::unhoisted};

#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum NumberType {
    /// The kernel's element type, if that has 16 bits.
    Narrow,
    F32,
    I32,
    I64,
}

/// An absent one has no value, and drops what is written.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Number {
    address: u64,
    stored_as: NumberType,
}

/// The bits of a [`Number`], which may still be on their way. A thread stalls at their first use.
#[derive(Clone, Copy)]
pub struct Loaded {
    of: Number,
    low: u32,
    high: u32,
}

impl Number {
    pub const ABSENT: Self = Self {
        address: 0,
        stored_as: NumberType::F32,
    };

    /// # Safety
    /// While a kernel has the view, `address` holds one live value of that type.
    pub unsafe fn new(address: u64, stored_as: NumberType) -> Self {
        Self { address, stored_as }
    }

    pub fn is_present(self) -> bool {
        self.address != 0
    }

    pub fn load(self) -> Loaded {
        // SAFETY: a view that is present has a value of this size.
        let [low, high, ..] = unsafe {
            match self.stored_as {
                _ if !self.is_present() => [0; 4],
                NumberType::Narrow => global::load::<2>(self.address),
                NumberType::I64 => global::load::<8>(self.address),
                _ => global::load::<4>(self.address),
            }
        };
        Loaded {
            of: self,
            low,
            high,
        }
    }

    /// One thread of the grid calls this. An integer is left as it is.
    pub fn set<T: Float>(self, value: f32) {
        // SAFETY: a view that is present has a value of this size.
        unsafe {
            match self.stored_as {
                _ if !self.is_present() => {}
                NumberType::Narrow => global::store::<2>(self.address, [T::pack(&[value; 2]); 4]),
                NumberType::F32 => global::store::<4>(self.address, [value.to_bits(); 4]),
                _ => {}
            }
        }
    }
}

impl Loaded {
    pub fn value<T: Float>(self) -> Option<f32> {
        // The compiler would otherwise convert in the branch that loads, and wait there.
        let low = unhoisted(self.low);
        self.of.is_present().then(|| match self.of.stored_as {
            NumberType::Narrow => T::unpack(low, 0),
            NumberType::F32 => f32::from_bits(low),
            NumberType::I32 => low as i32 as f32,
            NumberType::I64 => (u64::from(self.high) << 32 | u64::from(low)) as i64 as f32,
        })
    }
}
