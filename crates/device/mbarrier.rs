//! Barriers in shared memory that count threads and bytes, with which the warps of a pipeline hand
//! each other its stages. They need sm_90.

#[cfg(not(target_arch = "nvptx64"))]
use crate::machine::machine;
#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

/// A phase ends when it has had its count of arrivals, and all the bytes that they have announced.
#[derive(Clone, Copy)]
pub struct Mbarrier(pub(crate) u32);

impl Mbarrier {
    /// The shared memory that one takes.
    pub const BYTES: u32 = 8;

    /// # Safety
    /// `address` is a multiple of 8, and that many bytes of the launch's shared memory serve nothing
    /// else, in every block of the cluster. One thread calls [`init`](Self::init), and a barrier of
    /// the block or the cluster comes between that and any other use.
    pub unsafe fn at(address: u32) -> Self {
        Self(address)
    }

    /// Starts the first phase. Each will take `count` arrivals.
    pub fn init(self, count: u32) {
        either!(
            // SAFETY: see `at`.
            gpu: unsafe {
                asm!(
                    "// needs: sm_90",
                    "mbarrier.init.shared::cta.b64 [{}], {};",
                    "fence.mbarrier_init.release.cluster;",
                    in(reg32) self.0, in(reg32) count,
                )
            },
            host: machine().pipelines().init(self.0, count),
        )
    }

    /// Arrives, and makes the phase wait for `bytes` more from [`tma::load`](crate::tma::load).
    pub fn arrive_expecting(self, bytes: u32) {
        either!(
            // SAFETY: see `at`.
            gpu: unsafe {
                asm!(
                    "mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {};",
                    in(reg32) self.0, in(reg32) bytes,
                )
            },
            host: machine().pipelines().arrive(self.0, crate::cluster::rank(), bytes),
        )
    }

    /// Arrives if `wanted`. The condition is no branch, so the warp stays together.
    pub fn arrive_if(self, wanted: bool) {
        either!(
            // SAFETY: see `at`.
            gpu: unsafe {
                asm!(
                    "{{ .reg .pred p; setp.ne.u32 p, {1}, 0;",
                    "@p mbarrier.arrive.shared::cta.b64 _, [{0}]; }}",
                    in(reg32) self.0, in(reg32) u32::from(wanted),
                )
            },
            host: if wanted {
                machine().pipelines().arrive(self.0, crate::cluster::rank(), 0)
            },
        )
    }

    /// As [`arrive_if`](Self::arrive_if), at this barrier in the cluster's block `rank`.
    ///
    /// # Safety
    /// If it is wanted, there is such a block, and it has not exited.
    pub unsafe fn arrive_in(self, rank: u32, wanted: bool) {
        either!(
            // SAFETY: see `at`, and the caller vouches for the block.
            gpu: unsafe {
                asm!(
                    "{{ .reg .pred p; .reg .b32 there; setp.ne.u32 p, {2}, 0;",
                    // Or `there` might keep an older value, and would hold a register all along.
                    "mov.b32 there, {0};",
                    "@p mapa.shared::cluster.u32 there, {0}, {1};",
                    "@p mbarrier.arrive.shared::cluster.b64 _, [there]; }}",
                    in(reg32) self.0, in(reg32) rank, in(reg32) u32::from(wanted),
                )
            },
            host: if wanted {
                machine().pipelines().arrive(self.0, rank, 0)
            },
        )
    }

    /// Waits for the end of the phase of this parity, which is 0 for the first. Before that has
    /// ended, parity 1 counts as ended. A wait of 20 seconds is a trap, which spares a reset of the GPU.
    #[allow(
        named_asm_labels,
        reason = "braces give the labels a scope of their own"
    )]
    pub fn wait(self, parity: u32) {
        either!(
            // SAFETY: see `at`. The loop is in here so that the compiler sees no branch.
            gpu: unsafe {
                asm!(
                    "{{ .reg .pred p; .reg .u64 start, now;",
                    "mbarrier.try_wait.parity.shared::cta.b64 p, [{0}], {1};",
                    "@p bra ENDED;",
                    "mov.u64 start, %globaltimer;",
                    "AGAIN:",
                    "mbarrier.try_wait.parity.shared::cta.b64 p, [{0}], {1};",
                    "@p bra ENDED;",
                    "mov.u64 now, %globaltimer;",
                    "sub.s64 now, now, start;",
                    "setp.lt.s64 p, now, 20000000000;",
                    "@p bra AGAIN;",
                    "trap;",
                    "ENDED:",
                    "}}",
                    in(reg32) self.0, in(reg32) parity,
                )
            },
            host: machine().pipelines().wait(self.0, parity),
        )
    }
}
