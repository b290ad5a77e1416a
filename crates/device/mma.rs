//! The tensor cores of every GPU from sm_80, which a warp drives from its registers (`mma.sync`),
//! and the moves between those registers and shared memory (`ldmatrix`, `stmatrix`).
//!
//! All 32 lanes make each call together. A register holds a part of an 8 x 8 matrix of 16-bit
//! values: lane `l` has row `l / 4`, and in it the columns `2 * (l % 4)` and the next.
//!
//! ```
//! use rowfuse_device::{SliceMut, kernel, mma::{self, Half}, convert::bf16_pair, warp};
//! # use rowfuse_runtime::*;
//!
//! kernel! {
//!     fn twos_times_threes(out: SliceMut<[f32; 4]>) {
//!         let (a, b) = ([bf16_pair(2.0, 2.0); 4], [bf16_pair(3.0, 3.0); 2]);
//!         out.set(warp::lane_id() as usize, mma::multiply_add(Half::Bf16, a, b, [1.0; 4]));
//!     }
//! }
//!
//! let stream = Stream::new(&Device::simulator(Architecture::Sm80, 0))?;
//! let mut out = Buffer::zeros(&stream, 32)?;
//! stream.launch(&twos_times_threes, Grid::new(1, 32), (&mut out,))?;
//! assert_eq!(out.to_vec(&stream)?, [[16.0 * 6.0 + 1.0; 4]; 32]);
//! # Ok::<(), Error>(())
//! ```

use crate::{Packet, SharedSlice};
#[cfg(not(target_arch = "nvptx64"))]
use crate::{machine::machine, shared, warp::lane_id};
#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

/// The type of a product's factors. Its sums are f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Half {
    F16,
    Bf16,
}

#[cfg(not(target_arch = "nvptx64"))]
impl Half {
    /// The two values in a word.
    #[inline]
    pub fn unpack(self, word: u32) -> [f32; 2] {
        match self {
            Self::F16 => [word, word >> 16].map(|bits| crate::convert::f16_to_f32(bits as u16)),
            Self::Bf16 => [word << 16, word & 0xFFFF_0000].map(f32::from_bits),
        }
    }
}

/// `sums + a * bᵀ`, for `a` of 16 x 16 and `b` of 8 x 16.
///
/// `a` is the top left, bottom left, top right and bottom right of its matrix, and `b` the left and
/// the right. `sums` is a lane's two columns of the top half of 16 x 8, and then of the bottom half.
pub fn multiply_add(half: Half, a: [u32; 4], b: [u32; 2], mut sums: [f32; 4]) -> [f32; 4] {
    #[cfg(target_arch = "nvptx64")]
    macro_rules! mma {
        ($type:literal) => {
            asm!(
                concat!(
                    "mma.sync.aligned.m16n8k16.row.col.f32.", $type, ".", $type, ".f32 ",
                    "{{{0}, {1}, {2}, {3}}}, {{{4}, {5}, {6}, {7}}}, {{{8}, {9}}}, {{{10}, {11}, {12}, {13}}};",
                ),
                lateout(reg32) sums[0], lateout(reg32) sums[1], lateout(reg32) sums[2], lateout(reg32) sums[3],
                in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3],
                in(reg32) b[0], in(reg32) b[1],
                in(reg32) sums[0], in(reg32) sums[1], in(reg32) sums[2], in(reg32) sums[3],
                options(nomem, nostack),
            )
        };
    }
    either!(
        // SAFETY: it only computes.
        gpu: unsafe {
            match half {
                Half::F16 => mma!("f16"),
                Half::Bf16 => mma!("bf16"),
            }
        },
        host: {
            let lane = lane_id() as usize;
            machine().gather([a[0], a[1], a[2], a[3], b[0], b[1]], &mut |lanes| {
                for (at, sum) in sums.iter_mut().enumerate() {
                    let (row, column) = (lane / 4, lane % 4 * 2 + at % 2);
                    for (side, pair) in (0..8).map(|step| (step / 4, step % 4)) {
                        let a = half.unpack(lanes[4 * row + pair][2 * side + at / 2]);
                        let b = half.unpack(lanes[4 * column + pair][4 + side]);
                        *sum += a[0] * b[0] + a[1] * b[1];
                    }
                }
            })
        },
    );
    sums
}

/// Reads four 8 x 8 matrices, or their transposes. Lane `l` names row `l % 8` of matrix `l / 8`.
///
/// # Safety
/// `row` is a multiple of 16, and 16 bytes from it lie in the launch's shared memory.
pub unsafe fn load_matrices(row: u32, transposed: bool) -> [u32; 4] {
    #[cfg(target_arch = "nvptx64")]
    macro_rules! ldmatrix {
        ($suffix:literal) => {{
            let (a, b, c, d);
            asm!(
                concat!("ldmatrix.sync.aligned.m8n8.x4", $suffix, ".shared.b16 {{{}, {}, {}, {}}}, [{}];"),
                lateout(reg32) a, lateout(reg32) b, lateout(reg32) c, lateout(reg32) d,
                in(reg32) row, options(readonly),
            );
            [a, b, c, d]
        }};
    }
    either!(
        // SAFETY: the caller vouches for the address.
        gpu: unsafe { if transposed { ldmatrix!(".trans") } else { ldmatrix!("") } },
        host: {
            // SAFETY: as above.
            let [a, b, c, d] = unsafe { shared::load(row) };
            let (lane, mut parts) = (lane_id() as usize, [0; 4]);
            machine().gather([a, b, c, d, 0, 0], &mut |lanes| {
                for (part, rows) in parts.iter_mut().zip(lanes.chunks(8)) {
                    let column = |row: usize| rows[row][lane / 8] >> (lane / 4 % 2 * 16) & 0xFFFF;
                    *part = match transposed {
                        true => column(lane % 4 * 2) | column(lane % 4 * 2 + 1) << 16,
                        false => rows[lane / 4][lane % 4],
                    };
                }
            });
            parts
        },
    )
}

/// Writes four 8 x 8 matrices, as [`load_matrices`] reads them. It needs sm_90.
///
/// # Safety
/// As for [`load_matrices`].
pub unsafe fn store_matrices(row: u32, [a, b, c, d]: [u32; 4]) {
    either!(
        // SAFETY: the caller vouches for the address.
        gpu: unsafe {
            asm!(
                "// needs: sm_90",
                "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{}], {{{}, {}, {}, {}}};",
                in(reg32) row, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
            )
        },
        host: {
            let (lane, mut packet) = (lane_id() as usize, [0; 4]);
            machine().gather([a, b, c, d, 0, 0], &mut |lanes| {
                packet = [0, 1, 2, 3].map(|pair| lanes[lane % 8 * 4 + pair][lane / 8]);
            });
            // SAFETY: as above.
            unsafe { shared::store(row, packet) }
        },
    )
}

/// Shared memory as rows of eight 16-bit values. Each panics if `row` is out of bounds.
impl SharedSlice<Packet> {
    /// The safe form of [`load_matrices`].
    pub fn load_matrices(self, row: usize, transposed: bool) -> [u32; 4] {
        // SAFETY: the row is in bounds.
        unsafe { load_matrices(self.address_of(row), transposed) }
    }

    /// The safe form of [`store_matrices`].
    pub fn store_matrices(self, row: usize, matrices: [u32; 4]) {
        // SAFETY: the row is in bounds.
        unsafe { store_matrices(self.address_of(row), matrices) }
    }
}
