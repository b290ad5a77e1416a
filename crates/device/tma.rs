//! The tensor memory accelerator of sm_90, which moves a box of a matrix between global and shared
//! memory for one instruction of one thread. It reads zeros beyond the matrix, and writes nothing there.
//!
//! In shared memory a box is rows of [`ROW_BYTES`], in the order that [`swizzled`] gives.
//!
//! # Safety
//! For every unsafe function here: `tile` is a multiple of [`ALIGNMENT`], and the map's box fits in
//! the launch's shared memory from there.
#![allow(clippy::missing_safety_doc)]

#[cfg(not(target_arch = "nvptx64"))]
use crate::machine::machine;
use crate::mbarrier::Mbarrier;
#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

/// The width of a box.
pub const ROW_BYTES: u32 = 128;
/// The swizzle repeats after eight rows.
pub const ALIGNMENT: u32 = 8 * ROW_BYTES;
/// The most tensor maps that a launch may have.
pub const MAX_MAPS: usize = 10;

/// Where packet `packet` of row `row` lies in a box. Eight rows have it in eight sets of banks.
pub const fn swizzled(row: u32, packet: u32) -> u32 {
    row * ROW_BYTES + (packet ^ (row % 8)) * 16
}

/// One of a launch's tensor maps, which the runtime's `TensorMaps` hands out.
///
/// The maps themselves are a last parameter that the builder adds to the entry. So a graph captures
/// them with the launch, and none is ever stale.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct TensorMap {
    index: u32,
    slab: u32,
}

impl TensorMap {
    /// # Safety
    /// It reaches only a launch that has a map at this place, whose matrix is live.
    pub const unsafe fn new(index: usize) -> Self {
        let index = index as u32;
        Self { index, slab: 0 }
    }

    /// The matrix that is so many further on, of those that it covers. One beyond the last has no element.
    pub const fn slab(self, further: u32) -> Self {
        let slab = self.slab.wrapping_add(further);
        Self { slab, ..self }
    }

    /// `other` if the condition holds, with no branch.
    pub fn unless(self, condition: bool, other: Self) -> Self {
        let pick = |own, other| core::hint::select_unpredictable(condition, other, own);
        let (index, slab) = (pick(self.index, other.index), pick(self.slab, other.slab));
        Self { index, slab }
    }

    #[cfg(target_arch = "nvptx64")]
    fn address(self) -> u64 {
        let first: u64 = compute!("{{ .reg .b64 at; mov.u64 at, TENSOR_MAPS; cvta.param.u64 {}, at; }}" -> reg64);
        first + 128 * u64::from(self.index)
    }
}

/// The first threads of a block fetch the launch's maps, ahead of their use.
#[inline(always)]
pub fn prefetch_maps() {
    #[cfg(target_arch = "nvptx64")]
    if let index @ ..MAX_MAPS = crate::thread::thread_idx_x() as usize {
        // SAFETY: it is a hint.
        unsafe {
            let address = TensorMap::new(index).address();
            asm!("// needs: sm_90", "prefetch.tensormap [{}];", in(reg64) address);
        }
    }
}

/// What a tensor map says: matrices of 16-bit values, whose rows start on multiples of 16 bytes.
#[cfg(not(target_arch = "nvptx64"))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Mapped {
    pub address: u64,
    pub rows: u32,
    pub columns: u32,
    /// From one row to the next.
    pub stride_bytes: u64,
    /// The number of matrices.
    pub slabs: u32,
    /// From one to the next.
    pub slab_bytes: u64,
    /// Up to 256.
    pub box_rows: u32,
}

/// Starts to fill `tile` with the box at `[row, column]`, and counts all its bytes in `arrival`.
pub unsafe fn load(map: TensorMap, [row, column]: [u32; 2], tile: u32, arrival: Mbarrier) {
    either!(
        // SAFETY: see the module.
        gpu: unsafe {
            asm!(
                "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [{}], [{}, {{{}, {}, {}}}], [{}];",
                in(reg32) tile, in(reg64) map.address(), in(reg32) column, in(reg32) row,
                in(reg32) map.slab, in(reg32) arrival.0,
            )
        },
        host: {
            let own = 1 << crate::cluster::rank();
            machine().pipelines().load_box(map.index, [map.slab, row, column], tile, arrival.0, own)
        },
    )
}

/// The same for each block of the cluster that has its bit in `ranks`, with one read. None of them
/// may have exited. It needs sm_90a.
pub unsafe fn multicast(
    map: TensorMap,
    [row, column]: [u32; 2],
    tile: u32,
    arrival: Mbarrier,
    ranks: u16,
) {
    either!(
        // SAFETY: see the module.
        gpu: unsafe {
            asm!(
                "// needs: sm_90a",
                "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [{}], [{}, {{{}, {}, {}}}], [{}], {};",
                in(reg32) tile, in(reg64) map.address(), in(reg32) column, in(reg32) row,
                in(reg32) map.slab, in(reg32) arrival.0, in(reg16) ranks,
            )
        },
        host: machine().pipelines().load_box(map.index, [map.slab, row, column], tile, arrival.0, ranks),
    )
}

/// Starts to copy `bytes` from `source` to `to` as they lie, and counts them in `arrival`.
///
/// # Safety
/// Both stretches are live, and they start and end on multiples of 16 bytes.
pub unsafe fn load_bytes(source: u64, bytes: u32, to: u32, arrival: Mbarrier) {
    either!(
        // SAFETY: the caller vouches for both addresses.
        gpu: unsafe {
            asm!(
                "// needs: sm_90",
                "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [{}], [{}], {}, [{}];",
                in(reg32) to, in(reg64) source, in(reg32) bytes, in(reg32) arrival.0,
            )
        },
        host: machine().pipelines().load_bytes(source, bytes, to, arrival.0),
    )
}

/// Starts to copy `tile` to the box at `[row, column]`, if that is `wanted`. The kernel must be
/// allowed to write the matrix. The tile is in use until [`wait_for_stores`] has covered this.
pub unsafe fn store(map: TensorMap, [row, column]: [u32; 2], tile: u32, wanted: bool) {
    either!(
        // SAFETY: see the module.
        gpu: unsafe {
            asm!(
                "// needs: sm_90",
                "{{ .reg .pred p; setp.ne.u32 p, {}, 0;",
                "@p cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [{}, {{{}, {}, {}}}], [{}];",
                "cp.async.bulk.commit_group; }}",
                in(reg32) u32::from(wanted), in(reg64) map.address(), in(reg32) column,
                in(reg32) row, in(reg32) map.slab, in(reg32) tile,
            )
        },
        host: if wanted {
            machine().pipelines().store_box(map.index, [map.slab, row, column], tile)
        },
    )
}

/// Waits until all this thread's stores but the newest `PENDING` have read their tiles.
pub fn wait_for_stores<const PENDING: u32>() {
    either!(
        // SAFETY: it only waits.
        gpu: unsafe { asm!("// needs: sm_90", "cp.async.bulk.wait_group.read {};", const PENDING) },
        host: machine().pipelines().wait_for_stores(PENDING),
    )
}

/// Lets a [`store`] or a [`wgmma`](crate::wgmma) see what this thread has written to shared memory.
/// A barrier must follow if another thread starts that.
pub fn fence() {
    either!(
        // SAFETY: it only orders.
        gpu: unsafe { asm!("// needs: sm_90", "fence.proxy.async.shared::cta;") },
        host: machine().pipelines().fence(),
    )
}
