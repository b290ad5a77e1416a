//! The atomic operations of the slices, on words of global or shared memory.

#[cfg(not(target_arch = "nvptx64"))]
use crate::machine::{Space, machine};
use crate::{SharedSlice, SliceMut};
use bytemuck::{Pod, must_cast};

/// A live, aligned word of 4 or 8 bytes. Only the slices make one.
#[derive(Clone, Copy)]
pub struct Word {
    address: u64,
    #[cfg(not(target_arch = "nvptx64"))]
    space: Space,
}

impl Word {
    pub(crate) fn global(address: u64) -> Self {
        either!(gpu: Self { address }, host: Self { address, space: Space::Global })
    }

    pub(crate) fn shared(address: u32) -> Self {
        let address = u64::from(address);
        either!(
            gpu: Self { address: compute!("cvta.shared.u64 {}, {};" -> reg64, reg64 address) },
            host: Self { address, space: Space::Shared },
        )
    }
}

/// One `atom` instruction on registers of `$class`, which replaces `old` by the value of `$new` and
/// returns it.
macro_rules! atom {
    ($class:ident $bits:ty, $word:expr, $operation:expr, [$($operand:ident),+], |$old:pat_param| $new:expr) => {
        must_cast::<$bits, _>(either!(
            // SAFETY: the word is live and aligned.
            gpu: unsafe {
                let old;
                core::arch::asm!(
                    concat!("atom.", $operation, " {}, [{}]", $(atom!(@place $operand),)+ ";"),
                    lateout($class) old, in(reg64) $word.address, $(in($class) $operand),+
                );
                old
            },
            host: machine().update($word.space, $word.address, size_of::<Self>(), &|bits| {
                let $old: Self = must_cast(bits as $bits);
                must_cast::<Self, $bits>($new).into()
            }) as $bits,
        ))
    };
    (@place $operand:ident) => { ", {}" };
}

/// A type that can be added to and swapped atomically: an integer or a float of 32 or 64 bits.
pub trait AtomicAdd: Pod {
    #[doc(hidden)]
    fn fetch_add(word: Word, value: Self) -> Self;
    #[doc(hidden)]
    fn swap(word: Word, value: Self) -> Self;
}

/// A type that has every atomic operation: an integer of 32 or 64 bits.
#[allow(missing_docs)]
pub trait AtomicInteger: AtomicAdd {
    #[doc(hidden)]
    fn fetch(word: Word, operation: Operation, value: Self) -> Self;
    #[doc(hidden)]
    fn compare_and_swap(word: Word, current: Self, new: Self) -> Self;
}

#[derive(Clone, Copy)]
pub enum Operation {
    Min,
    Max,
    And,
    Or,
    Xor,
}

macro_rules! addable {
    ($($rust:ty: $ptx:literal in $class:ident $bits:ty, $width:literal, $add:expr;)*) => {$(
        impl AtomicAdd for $rust {
            fn fetch_add(word: Word, value: Self) -> Self {
                atom!($class $bits, word, concat!("add.", $ptx), [value], |old| $add(old, value))
            }

            fn swap(word: Word, value: Self) -> Self {
                atom!($class $bits, word, concat!("exch.b", $width), [value], |_| value)
            }
        }
    )*};
}

addable! {
    u32: "u32" in reg32 u32, 32, u32::wrapping_add;
    i32: "s32" in reg32 u32, 32, i32::wrapping_add;
    f32: "f32" in reg32 u32, 32, core::ops::Add::add;
    u64: "u64" in reg64 u64, 64, u64::wrapping_add;
    i64: "u64" in reg64 u64, 64, i64::wrapping_add;
    f64: "f64" in reg64 u64, 64, core::ops::Add::add;
}

macro_rules! integers {
    ($($rust:ty: $ptx:literal in $class:ident $bits:ty, $width:literal;)*) => {$(
        impl AtomicInteger for $rust {
            fn fetch(word: Word, operation: Operation, value: Self) -> Self {
                match operation {
                    Operation::Min => atom!($class $bits, word, concat!("min.", $ptx), [value], |old| old.min(value)),
                    Operation::Max => atom!($class $bits, word, concat!("max.", $ptx), [value], |old| old.max(value)),
                    Operation::And => atom!($class $bits, word, concat!("and.b", $width), [value], |old| old & value),
                    Operation::Or => atom!($class $bits, word, concat!("or.b", $width), [value], |old| old | value),
                    Operation::Xor => atom!($class $bits, word, concat!("xor.b", $width), [value], |old| old ^ value),
                }
            }

            fn compare_and_swap(word: Word, current: Self, new: Self) -> Self {
                atom!($class $bits, word, concat!("cas.b", $width), [current, new], |old| if old == current { new } else { old })
            }
        }
    )*};
}

integers! {
    u32: "u32" in reg32 u32, 32;
    i32: "s32" in reg32 u32, 32;
    u64: "u64" in reg64 u64, 64;
    i64: "s64" in reg64 u64, 64;
}

/// Gives both kinds of slice the same methods.
macro_rules! methods {
    ($($slice:ident),*) => {$(
        /// Atomic operations, with relaxed ordering. Each returns the old value, and panics if the
        /// index is out of bounds.
        impl<T: AtomicAdd> $slice<T> {
            /// Adds `value`. Integers wrap, and a sum of floats depends on the threads' order.
            #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
            pub fn fetch_add(self, index: usize, value: T) -> T {
                blame_caller!();
                T::fetch_add(self.word(index), value)
            }

            /// Stores `value`.
            #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
            pub fn swap(self, index: usize, value: T) -> T {
                blame_caller!();
                T::swap(self.word(index), value)
            }
        }

        impl<T: AtomicInteger> $slice<T> {
            methods!(@each fetch_min Min, fetch_max Max, fetch_and And, fetch_or Or, fetch_xor Xor);

            /// Stores `new` if the element is `current`, atomically, and returns the old value.
            #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
            pub fn compare_and_swap(self, index: usize, current: T, new: T) -> T {
                blame_caller!();
                T::compare_and_swap(self.word(index), current, new)
            }
        }
    )*};
    (@each $($method:ident $operation:ident),*) => {$(
        #[doc = concat!("As `AtomicU32::", stringify!($method), "`.")]
        #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
        pub fn $method(self, index: usize, value: T) -> T {
            blame_caller!();
            T::fetch(self.word(index), Operation::$operation, value)
        }
    )*};
}

methods!(SliceMut, SharedSlice);
