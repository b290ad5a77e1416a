//! The atomic operations of the slices, on words of global or shared memory.

#[cfg(not(target_arch = "nvptx64"))]
use crate::machine::{Space, machine};
use crate::{SharedSlice, SliceMut};
use bytemuck::{Pod, must_cast};

/// A live, aligned word. Only the slices make one.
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

/// One `atom` instruction, which replaces `old` by the value of `$new` and returns it.
macro_rules! atom {
    ($word:expr, $operation:expr, [$($operand:ident),+], |$old:pat_param| $new:expr) => {
        must_cast::<u32, _>(either!(
            // SAFETY: the word is live and aligned.
            gpu: unsafe {
                let old;
                core::arch::asm!(
                    concat!("atom.", $operation, " {}, [{}]", $(atom!(@place $operand),)+ ";"),
                    lateout(reg32) old, in(reg64) $word.address, $(in(reg32) $operand),+
                );
                old
            },
            host: machine().update($word.space, $word.address, &|bits| {
                let $old: Self = must_cast(bits);
                must_cast::<Self, u32>($new)
            }),
        ))
    };
    (@place $operand:ident) => { ", {}" };
}

/// A type that can be added to and swapped atomically: `u32`, `i32` and `f32`.
pub trait AtomicAdd: Pod {
    #[doc(hidden)]
    fn fetch_add(word: Word, value: Self) -> Self;
    #[doc(hidden)]
    fn swap(word: Word, value: Self) -> Self;
}

/// A type that has every atomic operation: `u32` and `i32`.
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
    ($($rust:ty: $ptx:literal, $add:expr;)*) => {$(
        impl AtomicAdd for $rust {
            fn fetch_add(word: Word, value: Self) -> Self {
                atom!(word, concat!("add.", $ptx), [value], |old| $add(old, value))
            }

            fn swap(word: Word, value: Self) -> Self {
                atom!(word, "exch.b32", [value], |_| value)
            }
        }
    )*};
}

addable! {
    u32: "u32", u32::wrapping_add;
    i32: "s32", i32::wrapping_add;
    f32: "f32", core::ops::Add::add;
}

macro_rules! integers {
    ($($rust:ty: $ptx:literal),*) => {$(
        impl AtomicInteger for $rust {
            fn fetch(word: Word, operation: Operation, value: Self) -> Self {
                match operation {
                    Operation::Min => atom!(word, concat!("min.", $ptx), [value], |old| old.min(value)),
                    Operation::Max => atom!(word, concat!("max.", $ptx), [value], |old| old.max(value)),
                    Operation::And => atom!(word, "and.b32", [value], |old| old & value),
                    Operation::Or => atom!(word, "or.b32", [value], |old| old | value),
                    Operation::Xor => atom!(word, "xor.b32", [value], |old| old ^ value),
                }
            }

            fn compare_and_swap(word: Word, current: Self, new: Self) -> Self {
                atom!(word, "cas.b32", [current, new], |old| if old == current { new } else { old })
            }
        }
    )*};
}

integers!(u32: "u32", i32: "s32");

/// Gives both kinds of slice the same methods.
macro_rules! methods {
    ($($slice:ident),*) => {$(
        /// Atomic operations, with relaxed ordering. Each returns the old value, and panics if the
        /// index is out of bounds.
        impl<T: AtomicAdd> $slice<T> {
            /// Adds `value`. Integers wrap, and a sum of floats depends on the threads' order.
            pub fn fetch_add(self, index: usize, value: T) -> T {
                T::fetch_add(self.word(index), value)
            }

            /// Stores `value`.
            pub fn swap(self, index: usize, value: T) -> T {
                T::swap(self.word(index), value)
            }
        }

        impl<T: AtomicInteger> $slice<T> {
            methods!(@each fetch_min Min, fetch_max Max, fetch_and And, fetch_or Or, fetch_xor Xor);

            /// Stores `new` if the element is `current`, atomically, and returns the old value.
            pub fn compare_and_swap(self, index: usize, current: T, new: T) -> T {
                T::compare_and_swap(self.word(index), current, new)
            }
        }
    )*};
    (@each $($method:ident $operation:ident),*) => {$(
        #[doc = concat!("As `AtomicU32::", stringify!($method), "`.")]
        pub fn $method(self, index: usize, value: T) -> T {
            T::fetch(self.word(index), Operation::$operation, value)
        }
    )*};
}

methods!(SliceMut, SharedSlice);
