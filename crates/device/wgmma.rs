//! The tensor cores of Hopper, which four warps drive together from shared memory, and which work
//! while the warps go on. A kernel that uses them is for sm_90a, and runs on no other GPU.
//!
//! A *warpgroup* is four neighbouring warps, the first a multiple of four. All its threads make
//! each call here together.

#[cfg(not(target_arch = "nvptx64"))]
use crate::machine::machine;
use crate::{mma::Half, tma};
#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

/// The threads in a warpgroup.
pub const THREADS: u32 = 128;
/// The bytes of a *panel*: a box of 64 x 64 values in shared memory, as [`tma`] lays it out.
pub const PANEL_BYTES: u32 = 64 * tma::ROW_BYTES;

/// A thread's sums for 64 columns of its warp's 16 rows: eight times those of
/// [`mma::multiply_add`](crate::mma::multiply_add), from left to right.
pub type Sums = [f32; 32];

/// Sixteen steps along K of some neighbouring panels.
#[derive(Clone, Copy)]
pub struct Descriptor(u64);

impl Descriptor {
    /// Quarter `quarter` of K in the panels from `address` on. K runs along their rows, or if they
    /// are `transposed`, down their columns.
    pub fn new(address: u32, transposed: bool, quarter: u32) -> Self {
        const SWIZZLE_128: u64 = 1 << 62;
        let (step, to_next_panel) = match transposed {
            true => (16 * tma::ROW_BYTES, PANEL_BYTES),
            false => (32, 16),
        };
        // Each field counts packets.
        let low = (address >> 4 & 0x3FFF) + quarter * step / 16 + ((to_next_panel / 16) << 16);
        Self(SWIZZLE_128 | u64::from(tma::ALIGNMENT / 16) << 32 | u64::from(low))
    }
}

/// One instruction on all of `$sums`, whose places are listed. The last is apart, for want of a comma.
#[cfg(target_arch = "nvptx64")]
macro_rules! wgmma {
    (E4M3 $adds:ident $($rest:tt)+) => {
        match $adds {
            true => wgmma!(@@ "k32" "e4m3" "" [] inout 1 $($rest)+),
            false => wgmma!(@@ "k32" "e4m3" "" [] inout 0 $($rest)+),
        }
    };
    ($half:ident $adds:ident $sums:ident $a:ident $b:ident $columns:literal: $($places:literal)+, $last:literal) => {
        match ($half, $adds) {
            (Half::F16, true) => wgmma!(@ "f16" inout 1 $sums $a $b $columns: $($places)+, $last),
            (Half::F16, false) => wgmma!(@ "f16" out 0 $sums $a $b $columns: $($places)+, $last),
            (Half::Bf16, true) => wgmma!(@ "bf16" inout 1 $sums $a $b $columns: $($places)+, $last),
            (Half::Bf16, false) => wgmma!(@ "bf16" out 0 $sums $a $b $columns: $($places)+, $last),
        }
    };
    (@ $type:literal $($rest:tt)+) => {
        wgmma!(@@ "k16" $type ", {a_transposed}, {b_transposed}"
            [a_transposed = const A_TRANSPOSED as u32, b_transposed = const B_TRANSPOSED as u32] $($rest)+)
    };
    (@@ $depth:literal $type:literal $layouts:literal [$($more:tt)*]
        $way:ident $scale:literal $sums:ident $a:ident $b:ident $columns:literal: $($place:literal)+, $last:literal) => {
        asm!(
            concat!(
                "wgmma.mma_async.sync.aligned.m64n", $columns, $depth, ".f32.", $type, ".", $type, " {{",
                $("{", $place, "}, ",)+ "{", $last, "}}}, {a}, {b}, ", $scale, ", 1, 1", $layouts, ";",
            ),
            $($way(reg32) $sums[$place],)+ $way(reg32) $sums[$last],
            a = in(reg64) $a.0, b = in(reg64) $b.0, $($more)*
        )
    };
}

/// Starts `sums += a * bᵀ`, for one panel of `a` and `PANELS` of `b`: 2, 3 or 4. Each warp gets 16
/// rows of the result. Unless it `adds`, which should be a constant, the sums start from 0.
///
/// # Safety
/// The panels start at multiples of [`tma::ALIGNMENT`] and lie in the launch's shared memory.
/// [`fence`] comes first, and nothing but this touches `sums` until [`wait`] has covered it.
#[inline(always)]
pub unsafe fn multiply_add<
    const PANELS: usize,
    const A_TRANSPOSED: bool,
    const B_TRANSPOSED: bool,
>(
    half: Half,
    a: Descriptor,
    b: Descriptor,
    sums: &mut [Sums; PANELS],
    adds: bool,
) {
    const { assert!(matches!(PANELS, 2..=4)) }
    let sums = sums.as_flattened_mut();
    #[cfg(target_arch = "nvptx64")]
    // SAFETY: the caller vouches for the panels and the registers.
    unsafe {
        match PANELS {
            2 => wgmma!(half adds sums a b 128:
                0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32
                33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61
                62, 63),
            3 => wgmma!(half adds sums a b 192:
                0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32
                33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61
                62 63 64 65 66 67 68 69 70 71 72 73 74 75 76 77 78 79 80 81 82 83 84 85 86 87 88 89 90
                91 92 93 94, 95),
            _ => wgmma!(half adds sums a b 256:
                0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32
                33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61
                62 63 64 65 66 67 68 69 70 71 72 73 74 75 76 77 78 79 80 81 82 83 84 85 86 87 88 89 90
                91 92 93 94 95 96 97 98 99 100 101 102 103 104 105 106 107 108 109 110 111 112 113 114
                115 116 117 118 119 120 121 122 123 124 125 126, 127),
        }
    }
    #[cfg(not(target_arch = "nvptx64"))]
    if !adds {
        sums.fill(0.0);
    }
    #[cfg(not(target_arch = "nvptx64"))]
    machine().pipelines().multiply_add(
        &|pair| half.unpack(pair.into())[0],
        [(a.0, A_TRANSPOSED), (b.0, B_TRANSPOSED)],
        sums,
    );
}

/// The same for two panels of `b` in FP8, where a panel's row has 128 values, and none is transposed.
/// These sums keep only 14 bits, so add them to others every few steps.
///
/// # Safety
/// As for [`multiply_add`].
#[inline(always)]
pub unsafe fn multiply_add_e4m3(a: Descriptor, b: Descriptor, sums: &mut [Sums; 2], adds: bool) {
    let sums = sums.as_flattened_mut();
    #[cfg(target_arch = "nvptx64")]
    // SAFETY: the caller vouches for the panels and the registers.
    unsafe {
        wgmma!(E4M3 adds sums a b 128:
            0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32
            33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61
            62, 63)
    }
    #[cfg(not(target_arch = "nvptx64"))]
    {
        if !adds {
            sums.fill(0.0);
        }
        // The even places along K, and then the odd ones.
        for side in 0..2 {
            let value = |pair: u16| crate::convert::e4m3_to_f32(pair.to_le_bytes()[side]);
            (machine().pipelines()).multiply_add(&value, [(a.0, false), (b.0, false)], sums);
        }
    }
}

/// Comes before a run of [`multiply_add`], and after all else that touches its sums.
#[inline(always)]
pub fn fence(sums: &mut [Sums]) {
    pin(sums);
    #[cfg(target_arch = "nvptx64")]
    // SAFETY: it only orders.
    unsafe {
        asm!("// needs: sm_90a", "wgmma.fence.sync.aligned;");
    }
}

/// Closes a group: the products that have been started since the last one.
pub fn commit() {
    either!(
        // SAFETY: it only marks a place in the queue.
        gpu: unsafe { asm!("// needs: sm_90a", "wgmma.commit_group.sync.aligned;") },
        host: machine().pipelines().commit_products(),
    )
}

/// Waits for all groups but the newest `PENDING`. Their panels may then be overwritten.
#[inline(always)]
pub fn wait<const PENDING: u32>(sums: &mut [Sums]) {
    either!(
        // SAFETY: it only waits.
        gpu: unsafe { asm!("// needs: sm_90a", "wgmma.wait_group.sync.aligned {};", const PENDING) },
        host: machine().pipelines().wait_for_products(PENDING),
    );
    pin(sums);
}

/// Keeps the compiler from moving a use of the sums across this place.
#[inline(always)]
fn pin(_sums: &mut [Sums]) {
    #[cfg(target_arch = "nvptx64")]
    for sum in _sums.as_flattened_mut() {
        // SAFETY: it is a comment.
        unsafe { asm!("// {}", inout(reg32) * sum) };
    }
}

/// Leaves each thread of this warpgroup `COUNT` registers, a multiple of 8, and frees the rest for
/// another. The kernel must [limit](crate::hint::limit_registers) its registers.
pub fn release_registers<const COUNT: u32>() {
    #[cfg(target_arch = "nvptx64")]
    // SAFETY: the assembler keeps the code that follows within the count.
    unsafe {
        asm!("// needs: sm_90a", "setmaxnreg.dec.sync.aligned.u32 {};", const COUNT);
    }
}

/// Waits until enough have been freed to give each thread of this warpgroup `COUNT`.
pub fn claim_registers<const COUNT: u32>() {
    #[cfg(target_arch = "nvptx64")]
    // SAFETY: it only waits.
    unsafe {
        asm!("// needs: sm_90a", "setmaxnreg.inc.sync.aligned.u32 {};", const COUNT);
    }
}
