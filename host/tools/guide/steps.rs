//! The grid that each step of the guide is launched with.

use super::shape;
use crate::{
    Buffer, DType, DeviceInfo, Error, LaunchOptions, Norm, NormForward, Result, Schedule, Stream,
    bf16,
};
use rowfuse_device::{Grid, WARP_SIZE};
use rowfuse_ops::launch_entry;
use rowfuse_rows::Entries;
use tool_kernels::guide::{self, Args, LANES, Matrix};

/// What every step adds to the mean square.
pub const EPS: f32 = 1e-6;

const THREADS: u32 = 256;
const WARPS: u32 = THREADS / WARP_SIZE;
/// The columns that each block of a cluster should keep: four packets a thread.
const STRETCH: u32 = 4 * LANES * THREADS;
/// The largest cluster that every GPU with clusters can run.
const MAX_CLUSTER: u32 = 8;

/// A way to compute a bf16 RMSNorm. The last two are the library's own kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Naive,
    Coalesced,
    Shuffles,
    Wide,
    Shared,
    Clusters,
    Persistent,
    Library,
}

impl Step {
    /// Queues the norm of `x`, whose rows are as long as `weight`.
    ///
    /// If this step cannot take such rows on this device, the error names the argument `step`.
    pub fn launch(
        self,
        stream: &Stream,
        x: &Buffer<bf16>,
        weight: &Buffer<bf16>,
        y: &mut Buffer<bf16>,
    ) -> Result<()> {
        let device = stream.device();
        if [x.device(), weight.device(), y.device()] != [device; 3] {
            let reason = "it belongs to another device than an operand";
            return Err(Error::invalid("stream", reason));
        }
        let (rows, columns) = shape(x.as_raw(), y.as_raw(), weight.len())?;

        let thread_a_row = Grid::new(rows.div_ceil(THREADS), THREADS);
        let warp_a_row = Grid::new(rows.div_ceil(WARPS), [WARP_SIZE, WARPS]);
        let block_a_row = Grid::new(rows, THREADS).with_shared_bytes(4 * THREADS);
        let cluster = columns.div_ceil(STRETCH).min(MAX_CLUSTER);
        let (kernel, grid): (&Entries<Args>, _) = match self {
            Self::Naive => (&guide::NAIVE, thread_a_row),
            Self::Coalesced => (&guide::COALESCED, block_a_row),
            Self::Shuffles => (&guide::SHUFFLES, warp_a_row),
            Self::Wide => (&guide::WIDE, warp_a_row),
            Self::Shared => (&guide::SHARED, on_chip(rows, columns, 1)),
            Self::Clusters => (&guide::CLUSTERS, on_chip(rows, columns, cluster)),
            Self::Persistent => return library(Schedule::Persistent, stream, x, weight, y),
            Self::Library => return library(Schedule::Auto, stream, x, weight, y),
        };
        if let Some(reason) = self.obstacle(columns, &grid, device.info()) {
            return Err(Error::invalid("step", reason));
        }

        // SAFETY: the buffers have these sizes and are aligned, y is borrowed exclusively, and
        // the grid is the one that the kernel was written for.
        unsafe {
            let args = Args {
                x: Matrix::new(x.as_raw().address, rows, columns),
                weight: Matrix::new(weight.as_raw().address, 1, columns),
                y: Matrix::new(y.as_raw().address, rows, columns),
                eps: EPS,
                cluster: grid.cluster,
            };
            launch_entry(stream, kernel, DType::Bf16, &grid, args)
        }
    }

    fn obstacle(self, columns: u32, grid: &Grid, device: &DeviceInfo) -> Option<&'static str> {
        let moves_packets = matches!(self, Self::Wide | Self::Shared | Self::Clusters);
        if moves_packets && !columns.is_multiple_of(LANES) {
            Some("16-byte accesses need a multiple of 8 columns")
        } else if device.resident_clusters[grid.cluster as usize] == 0 {
            Some("the device has no such clusters")
        } else if grid.shared_bytes > device.shared_per_block() {
            Some("the row does not fit in shared memory")
        } else {
            None
        }
    }
}

/// A cluster for each row, with room for it in shared memory.
fn on_chip(rows: u32, columns: u32, cluster: u32) -> Grid {
    Grid::new(rows * cluster, THREADS)
        .with_cluster(cluster)
        .with_shared_bytes(guide::shared_bytes(columns, cluster))
}

fn library(
    schedule: Schedule,
    stream: &Stream,
    x: &Buffer<bf16>,
    weight: &Buffer<bf16>,
    y: &mut Buffer<bf16>,
) -> Result<()> {
    let shape = [x.len() / weight.len(), weight.len()];
    let mut options = LaunchOptions::default();
    options.schedule = schedule;
    NormForward::new(Norm::Rms, x.view(shape)?, y.view_mut(shape)?, EPS)
        .weight(weight)
        .options(options)
        .launch(stream)
}
