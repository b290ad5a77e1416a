//! The block's shared memory, whose size the launch sets. [`slice()`] is the safe way to it, and the
//! other functions take 32-bit addresses.
//!
//! # Safety
//! For every unsafe function here: the address is a multiple of the access's size, and lies in the
//! launch's shared memory.
#![allow(clippy::missing_safety_doc)]

#[cfg(not(target_arch = "nvptx64"))]
use crate::machine::machine;
use crate::{Packet, SharedSlice};
use bytemuck::Pod;
#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

/// All of it, as elements of 1, 2, 4, 8 or 16 bytes. They hold anything until they are written.
pub fn slice<T: Pod>() -> SharedSlice<T> {
    SharedSlice::whole()
}

/// An array of a fixed size in each block, as CUDA's `__shared__ T name[LEN]`. It is a
/// [`SharedSlice`], apart from the launch's shared memory. A kernel may have 48 KiB of them.
///
/// ```
/// use rowfuse_device::prelude::*;
/// # use rowfuse_runtime::*;
///
/// kernel! {
///     fn reverse(bytes: SliceMut<u8>) {
///         let (tile, me) = (shared_array![u8; 3], thread::index_1d());
///         tile.set(me, bytes.get(me));
///         thread::sync_threads();
///         bytes.set(me, tile.get(2 - me));
///     }
/// }
///
/// let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0))?;
/// let mut bytes = Buffer::from_slice(&stream, b"abc")?;
/// stream.launch(&reverse, Grid::new(1, 3), (&mut bytes,))?;
/// assert_eq!(bytes.to_vec(&stream)?, b"cba");
/// # Ok::<(), Error>(())
/// ```
#[macro_export]
macro_rules! shared_array {
    ($element:ty; $len:expr) => {
        $crate::shared::array::<
            $element,
            { $len },
            { $crate::shared::name_of(concat!(module_path!(), " ", line!(), " ", column!())) },
        >()
    };
}

/// A hash (FNV-1a) of a place in the source.
#[doc(hidden)]
pub const fn name_of(place: &str) -> u64 {
    let (mut rest, mut hash) = (place.as_bytes(), 0xCBF2_9CE4_8422_2325_u64);
    while let [byte, later @ ..] = rest {
        (rest, hash) = (later, (hash ^ *byte as u64).wrapping_mul(0x100_0000_01B3));
    }
    hash
}

#[doc(hidden)]
pub fn array<T: Pod, const LEN: usize, const NAME: u64>() -> SharedSlice<T> {
    const { assert!(LEN > 0 && LEN * size_of::<T>() <= 48 << 10) }
    let address = either!(
        // SAFETY: it takes the address of a variable, which the comment has the builder declare.
        gpu: unsafe {
            let address;
            asm!(
                "// declare: .shared .align 16 .b8 ARRAY_{name}_{bytes}[{bytes}];",
                "mov.u32 {}, ARRAY_{name}_{bytes};",
                lateout(reg32) address, name = const NAME, bytes = const LEN * size_of::<T>(),
                options(pure, nomem, nostack),
            );
            address
        },
        host: machine().shared_array(NAME, (LEN * size_of::<T>()) as u32),
    );
    SharedSlice::at(address, LEN as u32)
}

/// The address of the first byte. The builder declares `SHARED` in every module.
pub fn base() -> u32 {
    either!(gpu: compute!("mov.u32 {}, SHARED;" -> reg32), host: 0)
}

/// The number of bytes.
pub fn size() -> u32 {
    either!(
        gpu: compute!("mov.u32 {}, %dynamic_smem_size;" -> reg32),
        host: machine().position().shared_bytes,
    )
}

/// Reads 16 bytes.
pub unsafe fn load(address: u32) -> Packet {
    either!(
        // SAFETY: see the module.
        gpu: unsafe {
            let (a, b, c, d);
            asm!(
                "ld.shared.v4.u32 {{{}, {}, {}, {}}}, [{}];",
                lateout(reg32) a, lateout(reg32) b, lateout(reg32) c, lateout(reg32) d,
                in(reg32) address, options(readonly),
            );
            [a, b, c, d]
        },
        host: {
            let mut packet = [0; 4];
            machine().load_shared(address, &mut packet);
            packet
        },
    )
}

/// Writes 16 bytes.
pub unsafe fn store(address: u32, [a, b, c, d]: Packet) {
    either!(
        // SAFETY: see the module.
        gpu: unsafe {
            asm!(
                "st.shared.v4.u32 [{}], {{{}, {}, {}, {}}};",
                in(reg32) address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
            )
        },
        host: machine().store_shared(address, &[a, b, c, d]),
    )
}

/// Reads 4 bytes.
pub unsafe fn load_word(address: u32) -> u32 {
    either!(
        // SAFETY: see the module.
        gpu: unsafe {
            let word;
            asm!("ld.shared.u32 {}, [{}];", lateout(reg32) word, in(reg32) address, options(readonly));
            word
        },
        host: {
            let mut word = [0];
            machine().load_shared(address, &mut word);
            word[0]
        },
    )
}

/// Writes 4 bytes.
pub unsafe fn store_word(address: u32, word: u32) {
    either!(
        // SAFETY: see the module.
        gpu: unsafe { asm!("st.shared.u32 [{}], {};", in(reg32) address, in(reg32) word) },
        host: machine().store_shared(address, &[word]),
    )
}

/// Reads `BYTES` bytes, 1 or 2, into the low end of a word.
pub unsafe fn load_narrow<const BYTES: usize>(address: u32) -> u32 {
    const { assert!(matches!(BYTES, 1 | 2)) }
    either!(
        // SAFETY: see the module.
        gpu: unsafe {
            let word;
            asm!("ld.shared.u{} {}, [{}];", const 8 * BYTES, lateout(reg32) word, in(reg32) address, options(readonly));
            word
        },
        host: {
            let mut bytes = [0; 4];
            machine().load_shared_bytes(address, &mut bytes[..BYTES]);
            u32::from_le_bytes(bytes)
        },
    )
}

/// Writes the low `BYTES` bytes of a word, 1 or 2.
pub unsafe fn store_narrow<const BYTES: usize>(address: u32, word: u32) {
    const { assert!(matches!(BYTES, 1 | 2)) }
    either!(
        // SAFETY: see the module.
        gpu: unsafe { asm!("st.shared.u{} [{}], {};", const 8 * BYTES, in(reg32) address, in(reg32) word) },
        host: machine().store_shared_bytes(address, &word.to_le_bytes()[..BYTES]),
    )
}
