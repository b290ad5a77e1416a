//! The ceiling of a cell: the fastest plain kernel that reads and writes as many bytes. It may do all
//! that the library may: start early, read ahead meanwhile, and choose its L2 policy.

use super::{
    cell::Traffic,
    data::{Carver, Data, packets},
    stopwatch::{Method, Stopwatch, Timed},
};
use crate::{Architecture, Buffer, DType, DeviceInfo, Result, Stream, raw::Array};
use rowfuse_device::Grid;
use rowfuse_ops::launch_entry;
use rowfuse_runtime::timing::{Effort, Pool, Timing};
use std::{fmt, time::Duration};
use tool_kernels::bench::{
    ceiling::{Args, STREAM},
    view::{Flag, Packets},
};

/// Each variant has sizes at which it is slow, so all are tried.
const THREADS: [u32; 4] = [128, 256, 512, 1024];
const VECTORS: [u32; 3] = [1, 2, 4];

/// What each multiprocessor reads ahead.
const EARLY_PACKETS: u32 = 2560;
/// The sizes that are also tried in the other ways.
const FINALISTS: usize = 3;

/// Blocks start at whole cache lines.
const PACKETS_PER_LINE: u32 = 8;
/// Any value but 0 will do, which is what a thread has that reads nothing.
const NEEDLE: u32 = 0x7FC0_FFEE;

#[derive(Clone, Copy, Debug)]
pub struct Variant {
    threads: u32,
    vectors: u32,
    way: Way,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Plain,
    /// With dependent launch, where the architecture has it, and the policy `evict_last`.
    Tuned,
    /// The same, and its first blocks read into L2 while the kernel before them ends.
    Prefetching,
}

impl Variant {
    fn all() -> impl Iterator<Item = Self> {
        let way = Way::Tuned;
        let with = move |threads| {
            VECTORS.map(|vectors| Self {
                threads,
                vectors,
                way,
            })
        };
        THREADS.into_iter().flat_map(with)
    }

    /// Shares out the longer side in full blocks, and the shorter among as many.
    fn arrange(
        self,
        device: &DeviceInfo,
        source: Packets,
        target: Packets,
        found: Flag,
    ) -> (Grid, Args) {
        let (longer, full) = (source.len.max(target.len), self.threads * self.vectors);
        let blocks = longer.div_ceil(full);
        let piece = |len: u32| {
            let share = (u64::from(len) * u64::from(full)).div_ceil(longer.into());
            (share as u32).next_multiple_of(PACKETS_PER_LINE)
        };
        let args = Args {
            source,
            target,
            found,
            needle: NEEDLE,
            source_piece: piece(source.len),
            target_piece: piece(target.len),
            vectors: self.vectors,
            evicts_last: self.way != Way::Plain,
            early_blocks: match self.way {
                Way::Prefetching => device.multiprocessors * EARLY_PACKETS / full,
                _ => 0,
            },
        };
        let is_dependent = self.way != Way::Plain && device.architecture != Architecture::Sm80;
        (
            Grid::new(blocks, self.threads).with_dependent(is_dependent),
            args,
        )
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "threads={} vectors={} {:?}",
            self.threads, self.vectors, self.way
        )
    }
}

/// Times every variant briefly, then the fastest in full, so that the ceiling is not the luckiest
/// of many readings. Returns that time, and the brief ones in seconds from fast to slow.
pub fn measure(
    stream: &Stream,
    stopwatch: &mut Stopwatch,
    traffic: Traffic,
    method: Method,
    effort: Effort,
) -> Result<(Timing, Vec<(f64, Variant)>)> {
    let buffers = Buffers::new(stream, traffic, method)?;
    let brief_method = match method {
        Method::Cold => Method::Cold,
        Method::Sustained { .. } => Method::Sustained { calls: None },
    };
    let brief = Effort {
        warmup: Duration::ZERO,
        measure: effort.measure / 100,
    };
    let mut race = |variants: Vec<Variant>, mut trials: Vec<(f64, Variant)>| {
        for variant in variants {
            let timing = stopwatch.time(&(&buffers, variant), brief_method, brief)?;
            trials.push((timing.seconds, variant));
        }
        trials.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok::<_, crate::Error>(trials)
    };
    let sizes = race(Variant::all().collect(), Vec::new())?;
    let ways = |&(_, variant): &(f64, Variant)| {
        [Way::Plain, Way::Prefetching].map(|way| Variant { way, ..variant })
    };
    let trials = race(
        sizes[..FINALISTS].iter().flat_map(ways).collect(),
        sizes.clone(),
    )?;
    let timing = stopwatch.time(&(&buffers, trials[0].1), method, effort)?;
    Ok((timing, trials))
}

struct Buffers {
    traffic: Traffic,
    pool: Pool,
    found: Buffer<i32>,
}

impl Buffers {
    fn new(stream: &Stream, traffic: Traffic, method: Method) -> Result<Self> {
        let mut measured = Carver::new(0);
        carve(&mut measured, traffic);
        let pool = method.allocate(stream, measured.footprint, traffic.total())?;
        for set in 0..pool.sets() {
            let [source, _] = carve(&mut Carver::new(pool.base(set)), traffic);
            // SAFETY: the pool holds the array, and pads it.
            unsafe { Data::Normal { deviation: 1.0 }.fill(stream, source, 0) }?;
        }
        let found = Buffer::zeros(stream, 1)?;
        Ok(Self {
            traffic,
            pool,
            found,
        })
    }
}

/// The source and the target of one set.
fn carve(carver: &mut Carver, traffic: Traffic) -> [Array; 2] {
    [traffic.read, traffic.written].map(|bytes| carver.array(DType::Bf16, bytes.div_ceil(2)))
}

impl Timed for (&Buffers, Variant) {
    fn sets(&self) -> usize {
        self.0.pool.sets()
    }

    fn launch(&self, stream: &Stream, set: usize) -> Result<()> {
        let (
            Buffers {
                traffic,
                pool,
                found,
            },
            variant,
        ) = self;
        let [source, target] = carve(&mut Carver::new(pool.base(set)), *traffic);
        let (grid, args) = variant.arrange(
            stream.device().info(),
            packets(source.address, traffic.read)?,
            packets(target.address, traffic.written)?,
            Flag {
                address: found.as_raw().address,
            },
        );
        // SAFETY: the pool holds both arrays, and pads them to whole packets.
        unsafe { launch_entry(stream, &STREAM, DType::F32, &grid, args) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;

    /// Streams a source of zeros, with the needle in one packet or none, over a target of ones.
    /// Returns whether the needle was found, and the target with one packet beyond its end.
    fn stream(variant: Variant, lens: [u32; 2], needle_at: Option<u32>) -> (bool, Vec<i32>) {
        let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0)).unwrap();
        let mut words = vec![0; 4 * lens[0] as usize];
        if let Some(packet) = needle_at {
            words[4 * packet as usize + packet as usize % 4] = NEEDLE as i32;
        }
        let buffers = [words, vec![1; 4 * lens[1] as usize + 4], vec![0]];
        let buffers = buffers.map(|words| Buffer::from_slice(&stream, &words).unwrap());
        let address = |index: usize| buffers[index].as_raw().address;
        let side = |index| Packets {
            address: address(index),
            len: lens[index],
        };
        let (grid, args) = variant.arrange(
            stream.device().info(),
            side(0),
            side(1),
            Flag {
                address: address(2),
            },
        );
        // SAFETY: the views are those of the three buffers.
        unsafe { launch_entry(&stream, &STREAM, DType::F32, &grid, args) }.unwrap();
        let [_, target, found] = buffers.map(|buffer| buffer.to_vec(&stream).unwrap());
        (found == [1], target)
    }

    #[test]
    fn every_variant_reads_and_writes_all_its_bytes_and_no_more() {
        for (variant, way) in Variant::all().zip(
            [Way::Plain, Way::Tuned, Way::Prefetching]
                .into_iter()
                .cycle(),
        ) {
            let variant = Variant { way, ..variant };
            for lens in [[1, 1], [4099, 2050], [1500, 4100], [4200, 3]] {
                let (found, target) = stream(variant, lens, None);
                let (written, beyond) = target.split_at(target.len() - 4);
                assert!(
                    !found && written.iter().all(|&word| word == 0),
                    "{variant} {lens:?}"
                );
                assert_eq!(beyond, [1; 4]);
                for packet in [0, lens[0] / 2, lens[0] - 1] {
                    assert!(
                        stream(variant, lens, Some(packet)).0,
                        "{variant} {lens:?} {packet}"
                    );
                }
            }
        }
    }
}
