//! The instructions of a pipeline: its barriers, TMA and `wgmma`. Each moves its data at once, and
//! leaves records from which a use that is too early is found.

use crate::block::{Activity, Block, LANES};
use crate::clock::{Event, MAX_MBARRIERS};
use crate::cluster::{Cluster, ThreadId};
use crate::counting::Counting;
use crate::fault::{Access, Checked, violation};
use crate::machine::Gpu;
use crate::shared::word_in_line;
use rowfuse_device::machine::{Machine, Pipelines};
use rowfuse_device::tma::{ALIGNMENT, Mapped, ROW_BYTES};

/// The 16-bit values in a row of a box.
const BOX_COLUMNS: u32 = ROW_BYTES / 2;
const DEPTH: usize = 16;

/// A line's words, without the swizzle.
pub type Words = [u32; ROW_BYTES as usize / 4];

impl Cluster {
    /// The index of the mbarrier at `address` in the block `rank`, if `user` can be sure it exists.
    fn find_counting(&self, user: ThreadId, rank: usize, address: u32) -> Checked<usize> {
        let Some(block) = self.blocks.get(rank) else {
            violation!(
                OutOfBounds,
                "names rank {rank} in a cluster of {}",
                self.blocks.len()
            );
        };
        if block.has_exited() {
            violation!(
                Mbarrier,
                "uses an mbarrier of rank {rank}, which has exited"
            );
        }
        let is_it =
            |it: &Counting| it.address == address && self.is_published(it.origin, rank, user);
        let Some(index) = block.counting.iter().position(is_it) else {
            violation!(
                Mbarrier,
                "uses shared address {address:#x} of rank {rank} as an mbarrier, \
                 before `init` and a barrier have made it one"
            );
        };
        Ok(index)
    }
}

impl Gpu {
    fn map(&self, index: u32, tile: u32) -> Checked<Mapped> {
        let Some(&map) = self.maps.get(index as usize) else {
            violation!(
                OutOfBounds,
                "uses tensor map {index}, of the launch's {}",
                self.maps.len()
            );
        };
        let bytes = (map.box_rows * ROW_BYTES) as usize;
        Access::shared("moves a box of", tile, bytes).aligned_to(ALIGNMENT as usize)?;
        Ok(map)
    }

    fn try_load_box(
        &self,
        map: u32,
        place: [u32; 3],
        tile: u32,
        mbarrier: u32,
        ranks: u16,
    ) -> Checked {
        let map = self.map(map, tile)?;
        let mut lines = vec![Words::default(); map.box_rows as usize];
        for (line, (address, bytes)) in lines.iter_mut().zip(rows_inside(map, place)?) {
            self.global(address)?
                .read(address, &mut bytemuck::bytes_of_mut(line)[..bytes])?;
        }
        let words = |(line, words): (u32, Words)| {
            let place = |at| word_in_line(tile + line * ROW_BYTES, at);
            (0..).map(place).zip(words).collect()
        };
        let lines: Vec<_> = (0..).zip(lines).map(words).collect();
        self.deliver(&lines, mbarrier, ranks)
    }

    fn try_load_bytes(&self, source: u64, bytes: u32, to: u32, mbarrier: u32) -> Checked {
        if !(source | u64::from(bytes | to)).is_multiple_of(16) {
            violation!(
                Misaligned,
                "has TMA move {bytes} bytes from {source:#x} to {to:#x}, not all multiples of 16"
            );
        }
        let mut words = vec![0; bytes as usize / 4];
        self.global(source)?
            .read(source, bytemuck::cast_slice_mut(&mut words))?;
        let words: Vec<_> = (to as usize / 4..).zip(words).collect();
        let line_of = |(index, _): &(usize, u32)| index * 4 / ROW_BYTES as usize;
        let lines = words.chunk_by(|one, next| line_of(one) == line_of(next));
        let own = 1 << rowfuse_device::cluster::rank();
        self.deliver(&lines.map(Vec::from).collect::<Vec<_>>(), mbarrier, own)
    }

    /// Each line is its words' indices and values.
    fn deliver(&self, lines: &[Vec<(usize, u32)>], mbarrier: u32, ranks: u16) -> Checked {
        let bytes = lines.iter().map(|line| 4 * line.len() as u32).sum();
        self.in_cluster(|cluster, id| {
            let known = cluster.blocks[id.rank].warps[id.thread / LANES]
                .clock
                .clone();
            for rank in (0..16).filter(|rank| ranks >> rank & 1 == 1) {
                let index = cluster.find_counting(id, rank, mbarrier)?;
                let block = &mut cluster.blocks[rank];
                let end = block.counting[index].deliver(bytes);
                let own = (rank == id.rank).then_some(id.thread);
                for line in lines {
                    block.fill_line(own, &known, line, end)?;
                }
            }
            Ok(())
        })
    }

    fn try_store_box(&self, map: u32, place: [u32; 3], tile: u32) -> Checked {
        let map = self.map(map, tile)?;
        let addresses: Vec<_> = (0..map.box_rows)
            .map(|row| tile + row * ROW_BYTES)
            .collect();
        let mut rows = rows_inside(map, place)?;
        for &address in &addresses {
            let line = self.in_block(|block, thread| block.start_reading_line(thread, address))?;
            if let Some((address, bytes)) = rows.next() {
                self.global(address)?
                    .write(address, &bytemuck::bytes_of(&line)[..bytes])?;
            }
        }
        self.in_block(|block, thread| block.threads[thread].box_stores.push_back(addresses));
        Ok(())
    }

    /// Has the warp meet. Its last lane to come does `work`, before any goes on.
    fn once_in_warp(&self, work: impl FnOnce(&mut Block, usize) -> Checked) {
        let done = self.in_block(|block, thread| match block.is_last_of_warp(thread) {
            true => work(block, thread),
            false => Ok(()),
        });
        self.or_stop(done);
        self.shuffle(0, 0);
    }
}

/// The address and the bytes of each row of a box that are in the matrix.
fn rows_inside(
    map: Mapped,
    [slab, top, left]: [u32; 3],
) -> Checked<impl Iterator<Item = (u64, usize)>> {
    if !left.is_multiple_of(8) {
        violation!(
            Misaligned,
            "moves a box from column {left}, not a multiple of 16 bytes"
        );
    }
    let bytes = 2 * map.columns.saturating_sub(left).min(BOX_COLUMNS) as usize;
    let end = if slab < map.slabs { map.rows } else { 0 };
    let rows = top..top.saturating_add(map.box_rows).min(end);
    let start = map.address + u64::from(slab) * map.slab_bytes + 2 * u64::from(left);
    Ok(rows.map(move |row| (start + u64::from(row) * map.stride_bytes, bytes)))
}

/// Rows `first..first + count` of a factor, with [`DEPTH`] values each, by its descriptor.
fn read_factor(
    block: &mut Block,
    thread: usize,
    value: &dyn Fn(u16) -> f32,
    (descriptor, is_transposed): (u64, bool),
    [first, count]: [usize; 2],
) -> Checked<Vec<[f32; DEPTH]>> {
    let field = |shift: u32| 16 * (descriptor >> shift & 0x3FFF) as usize;
    let (start, leading, stride) = (field(0), field(16), field(32));
    let width = ROW_BYTES as usize;
    if descriptor >> 62 != 1 || start % ALIGNMENT as usize + 2 * DEPTH > width {
        violation!(
            Misaligned,
            "multiplies by {descriptor:#x}, which is not in swizzled panels"
        );
    }
    let (mut rows, mut line) = (vec![[0.0; DEPTH]; count], (usize::MAX, Words::default()));
    for at in 0..count * DEPTH {
        // In the order of the addresses, so that each line is read once.
        let (row, k) = match is_transposed {
            true => (at % count, at / count),
            false => (at / DEPTH, at % DEPTH),
        };
        let (place, columns) = (first + row, BOX_COLUMNS as usize);
        let address = start
            + match is_transposed {
                true => {
                    place / columns * leading + k / 8 * stride + k % 8 * width + place % columns * 2
                }
                false => place / 8 * stride + place % 8 * width + 2 * k,
            };
        if address / width != line.0 {
            let aligned = (address - address % width) as u32;
            line = (address / width, block.start_reading_line(thread, aligned)?);
            block.warps[thread / LANES].open_product.push(aligned);
        }
        rows[row][k] = value((line.1[address % width / 4] >> (8 * (address % 4))) as u16);
    }
    Ok(rows)
}

impl Pipelines for Gpu {
    fn named_barrier(&self, name: u32, threads: u32, waits: bool) {
        self.sync_warp();
        let name = name as usize;
        let passes = self.in_block(|block, thread| {
            let (known, passes) = (block.signal(thread), block.named[name].passes);
            block.named[name].arrive(&known, threads);
            passes
        });
        if waits {
            self.wait(Activity::AtNamedBarrier { name, passes });
            self.in_block(|block, thread| {
                block.warps[thread / LANES]
                    .clock
                    .join(&block.named[name].published);
            });
        }
    }

    fn init(&self, mbarrier: u32, count: u32) {
        self.or_stop(self.in_block(|block, thread| {
            if count == 0 || block.counting.len() == MAX_MBARRIERS {
                violation!(
                    Mbarrier,
                    "makes an mbarrier of no arrival, or more than {MAX_MBARRIERS} of them"
                );
            }
            let identity = Event::of_mbarrier(block.rank, block.counting.len(), 0);
            let origin = block.reserve_mbarrier(thread, mbarrier)?;
            block
                .counting
                .push(Counting::new(mbarrier, origin, count, identity));
            Ok(())
        }));
    }

    fn arrive(&self, mbarrier: u32, rank: u32, expected_bytes: u32) {
        self.or_stop(self.in_cluster(|cluster, id| {
            let index = cluster.find_counting(id, rank as usize, mbarrier)?;
            let known = cluster.blocks[id.rank].signal(id.thread);
            cluster.blocks[rank as usize].counting[index].arrive(&known, expected_bytes)
        }));
    }

    fn wait(&self, mbarrier: u32, parity: u32) {
        let index = self.or_stop(self.in_cluster(|it, id| it.find_counting(id, id.rank, mbarrier)));
        Gpu::wait(self, Activity::AtCounting { index, parity });
        self.in_block(|block, thread| {
            block.warps[thread / LANES]
                .clock
                .join(&block.counting[index].published);
        });
    }

    fn load_box(&self, map: u32, place: [u32; 3], tile: u32, mbarrier: u32, ranks: u16) {
        self.or_stop(self.try_load_box(map, place, tile, mbarrier, ranks));
    }

    fn load_bytes(&self, source: u64, bytes: u32, to: u32, mbarrier: u32) {
        self.or_stop(self.try_load_bytes(source, bytes, to, mbarrier));
    }

    fn store_box(&self, map: u32, place: [u32; 3], tile: u32) {
        self.or_stop(self.try_store_box(map, place, tile));
    }

    fn wait_for_stores(&self, pending: u32) {
        self.in_block(|block, thread| {
            let stores = &mut block.threads[thread].box_stores;
            let ended = stores.len().saturating_sub(pending as usize);
            let lines = stores.drain(..ended).flatten().collect();
            block.end_reading_lines(thread, lines);
        });
    }

    fn fence(&self) {
        self.in_block(|block, thread| block.threads[thread].fences += 1);
    }

    fn multiply_add(&self, value: &dyn Fn(u16) -> f32, [a, b]: [(u64, bool); 2], sums: &mut [f32]) {
        let columns = 2 * sums.len();
        self.once_in_warp(|block, thread| {
            let a = read_factor(block, thread, value, a, [thread / LANES % 4 * 16, 16])?;
            let b = read_factor(block, thread, value, b, [0, columns])?;
            block.warps[thread / LANES].factors = [a, b];
            Ok(())
        });
        self.in_block(|block, thread| {
            let ([a, b], lane) = (&block.warps[thread / LANES].factors, thread % LANES);
            for (at, sum) in sums.iter_mut().enumerate() {
                let (a, b) = (
                    &a[lane / 4 + at / 2 % 2 * 8],
                    &b[lane % 4 * 2 + at / 4 * 8 + at % 2],
                );
                // In four chains, which the host can work on at once.
                let chains: [f32; 4] = std::array::from_fn(|chain| {
                    (0..DEPTH / 4).fold(0.0, |sum, k| sum + a[4 * k + chain] * b[4 * k + chain])
                });
                *sum += chains.iter().sum::<f32>();
            }
        });
    }

    fn commit_products(&self) {
        self.once_in_warp(|block, thread| {
            let warp = &mut block.warps[thread / LANES];
            warp.products
                .push_back(std::mem::take(&mut warp.open_product));
            Ok(())
        });
    }

    fn wait_for_products(&self, pending: u32) {
        self.once_in_warp(|block, thread| {
            let products = &mut block.warps[thread / LANES].products;
            let ended = products.len().saturating_sub(pending as usize);
            let lines = products.drain(..ended).flatten().collect();
            block.end_reading_lines(thread, lines);
            Ok(())
        });
    }
}
