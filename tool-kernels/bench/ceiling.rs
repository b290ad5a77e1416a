//! The ceiling: a kernel that only moves bytes, and need not write as many as it reads.

use super::view::{Flag, Packets};
use rowfuse_device::{grid, thread};
use rowfuse_rows::{Form, Specialiser, entries};

/// The most packets that a thread reads, or writes.
const MAX_VECTORS: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Args {
    pub source: Packets,
    pub target: Packets,
    /// Raised if the words that one thread reads have `needle` as their exclusive or. So the
    /// compiler cannot drop the reads that are not copied.
    pub found: Flag,
    pub needle: u32,
    /// The packets that each block reads: at most `vectors` for each thread.
    pub source_piece: u32,
    /// The packets that each block writes, with the same limit.
    pub target_piece: u32,
    /// 1, 2 or 4.
    pub vectors: u32,
    /// Reads with the L2 policy `evict_last`.
    pub evicts_last: bool,
    /// The blocks that read into L2 while the kernel before is still running.
    pub early_blocks: u32,
}

fn stream(args: &Args) {
    let block = thread::block_idx_x();
    let source = args.source.take((block + 1) * args.source_piece);
    let target = args.target.take((block + 1) * args.target_piece);
    let place =
        |piece, vector| block * piece + vector * thread::block_dim_x() + thread::thread_idx_x();

    grid::launch_dependents();
    if block < args.early_blocks {
        (0..args.vectors).for_each(|vector| source.prefetch(place(args.source_piece, vector)));
    }
    grid::wait_for_producers();

    let mut packets = [[0; 4]; MAX_VECTORS as usize];
    for (vector, packet) in (0..args.vectors).zip(&mut packets) {
        *packet = source.get(place(args.source_piece, vector), args.evicts_last);
    }
    for (vector, packet) in (0..args.vectors).zip(&packets) {
        target.set(place(args.target_piece, vector), *packet);
    }
    let words = packets.as_flattened().iter();
    if words.fold(0, |digest, word| digest ^ word) == args.needle {
        args.found.raise();
    }
}

struct Vectors(u32);

impl Form<Args> for Vectors {
    fn apply(self, args: &mut Args, entry: &mut Specialiser) {
        entry.fix(&mut args.vectors, self.0);
    }
}

entries! {
    pub static STREAM: Args = stream => {
        bench_stream_x1: [F32] = Vectors(1);
        bench_stream_x2: [F32] = Vectors(2);
        bench_stream_x4: [F32] = Vectors(4);
    }
}
