//! The main loop on Hopper. One warpgroup fetches panels with TMA, and the others multiply them.

use crate::{
    Engine, Epilogue, Factor, Fragment, PANEL, Panel, Scheduler, Sharing, Source, Writer,
    epilogue::strip, ring::Ring,
};
use rowfuse_device::{
    WARP_SIZE, cluster, grid, hint, shared, thread, tma, warp,
    wgmma::{self, Descriptor, PANEL_BYTES, Sums},
};

/// Hopper's engine, for tiles that are `PANELS` panels wide: 2, 3 or 4. Every factor needs a tensor
/// map, and so rows that start on multiples of 16 bytes.
///
/// A block has a warpgroup that fetches, and one more for each 64 rows of a tile. That makes two
/// more, or with tiles of two panels, two or three.
pub struct Wgmma<const PANELS: usize>;

impl<const PANELS: usize> Wgmma<PANELS> {
    /// The most rows in a tile.
    pub const MAX_ROWS: u32 = if PANELS == 2 { 192 } else { 128 };
    /// The buffers of each warp's [`Writer`]. Narrower tiles gain more from a further stage.
    const BUFFERS: u32 = if PANELS == 4 { 2 } else { 1 };

    /// The threads of a block whose tiles have so many rows.
    pub const fn threads(rows: u32) -> u32 {
        (rows / PANEL + 1) * wgmma::THREADS
    }

    /// The shared memory that such a block uses, of the `most` that it may have.
    pub fn shared_bytes(rows: u32, most: u32) -> u32 {
        let fixed = Self::buffer_bytes(rows) + Ring::HEADERS_BYTES;
        let stages = most.saturating_sub(fixed) / Self::stage_bytes(rows);
        fixed + stages.clamp(2, Ring::MAX_STAGES) * Self::stage_bytes(rows)
    }

    const fn buffer_bytes(rows: u32) -> u32 {
        rows / Fragment::ROWS * Self::BUFFERS * Writer::BUFFER_BYTES
    }

    /// The panels of `a`, and then those of `b`.
    const fn stage_bytes(rows: u32) -> u32 {
        (rows / PANEL + PANELS as u32) * PANEL_BYTES
    }

    /// Producer `index` fetches that panel of each factor. One thread could not keep up with them all.
    #[inline(always)]
    fn produce(
        mut ring: Ring,
        [rows, index]: [u32; 2],
        source: &impl Source,
        scheduler: &impl Scheduler,
    ) {
        let a = Route::of(index, rows / PANEL, scheduler.sharing() == Sharing::A);
        let b = Route::of(index, PANELS as u32, scheduler.sharing() == Sharing::B);
        let (is_first, mut turn) = (index == 0, 0);
        while let Some(tile) = scheduler.tile(turn) {
            ring.wait_until_empty();
            if is_first {
                ring.write_tile(Some(tile));
            }
            if tile.steps == 0 {
                ring.announce(false);
                ring.advance();
            }
            for step in tile.first_step..tile.first_step + tile.steps {
                ring.wait_until_empty();
                ring.announce(is_first);
                a.fetch(&ring, index, || source.a(&tile, index, step));
                b.fetch(&ring, rows / PANEL + index, || source.b(&tile, index, step));
                ring.advance();
            }
            turn += 1;
        }
        ring.close(is_first);
    }

    /// `warp` counts the consumers' warps.
    #[inline(always)]
    fn consume<S: Source>(
        mut ring: Ring,
        [rows, warp]: [u32; 2],
        source: &S,
        epilogue: &impl Epilogue,
    ) {
        let buffers = shared::base() + Self::buffer_bytes(warp * Fragment::ROWS);
        // SAFETY: the ring has left room for each warp's buffers.
        let mut writer = unsafe { Writer::through(buffers, Self::BUFFERS, PANELS as u32) };
        let offsets = [warp / 4, rows / PANEL].map(|panels| panels * PANEL_BYTES);
        while let Some(tile) = ring.read_tile() {
            let (ring, steps, writer) = (&mut ring, tile.steps, &mut writer);
            // The layouts are part of the instruction.
            let sums = match source.transposed() {
                _ if steps == 0 => Self::skip(ring),
                [false, false] => {
                    Self::sum::<S::Element, false, false>(ring, offsets, steps, writer)
                }
                [false, true] => Self::sum::<S::Element, false, true>(ring, offsets, steps, writer),
                [true, false] => Self::sum::<S::Element, true, false>(ring, offsets, steps, writer),
                [true, true] => Self::sum::<S::Element, true, true>(ring, offsets, steps, writer),
            };
            writer.flush_all();
            epilogue.finish(&tile, strip(&tile, warp * Fragment::ROWS, &sums), writer);
        }
        writer.flush_all();
        tma::wait_for_stores::<0>();
    }

    /// The sums of a tile with no step. A way round the loop that met its last wait would make the
    /// assembler wait for every product.
    #[inline(always)]
    fn skip(ring: &mut Ring) -> [Sums; PANELS] {
        ring.release();
        ring.advance();
        // The assembler would set plain zeros ahead of every tile.
        [[f32::from_bits(warp::warp_shuffle_idx(0, 0)); _]; PANELS]
    }

    /// One tile's sums. The next step's products start before the last one's have ended.
    #[inline(always)]
    fn sum<T: Factor, const A_TRANSPOSED: bool, const B_TRANSPOSED: bool>(
        ring: &mut Ring,
        offsets: [u32; 2],
        steps: u32,
        writer: &mut Writer,
    ) -> [Sums; PANELS] {
        let (mut sums, mut last) = ([[0.0; _]; PANELS], *ring);
        Self::start_step::<T, A_TRANSPOSED, B_TRANSPOSED>(ring, offsets, &mut sums, true);
        ring.advance();
        for step in 1..steps {
            Self::start_step::<T, A_TRANSPOSED, B_TRANSPOSED>(ring, offsets, &mut sums, false);
            wgmma::wait::<1>(&mut sums);
            last.release();
            if step <= 5 {
                hint::rarely();
                match step {
                    2 => writer.flush(0),
                    5 => writer.flush(1),
                    _ => {}
                }
            }
            last = *ring;
            ring.advance();
        }
        wgmma::wait::<0>(&mut sums);
        last.release();
        sums
    }

    /// `a` and `b` are the factors' places in the stage. A first step spares the clearing of the sums.
    #[inline(always)]
    fn start_step<T: Factor, const A_TRANSPOSED: bool, const B_TRANSPOSED: bool>(
        ring: &Ring,
        [a, b]: [u32; 2],
        sums: &mut [Sums; PANELS],
        is_first: bool,
    ) {
        ring.wait_until_full();
        wgmma::fence(if is_first { &mut [] } else { &mut *sums });
        for quarter in 0..4 {
            let a = Descriptor::new(ring.address() + a, A_TRANSPOSED, quarter);
            let b = Descriptor::new(ring.address() + b, B_TRANSPOSED, quarter);
            // SAFETY: the stage has these panels, and the sums are read only after the last wait.
            unsafe {
                wgmma::multiply_add::<PANELS, A_TRANSPOSED, B_TRANSPOSED>(
                    T::HALF,
                    a,
                    b,
                    sums,
                    !is_first || quarter > 0,
                );
            }
        }
        wgmma::commit();
    }
}

/// For whom a producer fetches a panel. If two blocks share a factor, each fetches every other for both.
#[derive(Clone, Copy, PartialEq)]
enum Route {
    Nobody,
    OwnBlock,
    BothBlocks,
}

impl Route {
    /// That of panel `index`, of a factor that has `count`.
    #[inline(always)]
    fn of(index: u32, count: u32, is_shared: bool) -> Self {
        match is_shared && cluster::size() == 2 {
            _ if index >= count => Self::Nobody,
            false => Self::OwnBlock,
            true if index % 2 == cluster::rank() => Self::BothBlocks,
            true => Self::Nobody,
        }
    }

    /// Starts to fill the stage's panel `place`.
    #[inline(always)]
    fn fetch<T>(self, ring: &Ring, place: u32, panel: impl FnOnce() -> Panel<T>) {
        if self == Self::Nobody {
            return;
        }
        let (panel, to) = (panel(), ring.address() + place * PANEL_BYTES);
        let matrix = panel.matrix.0;
        assert!(
            matrix.has_map,
            "a factor's rows do not start on multiples of 16 bytes"
        );
        // SAFETY: an input's box is a panel, and the stage has room for it in both blocks. They have
        // released the stage, and stay until its consumers have released it again.
        unsafe {
            match self {
                Self::BothBlocks => tma::multicast(matrix.map, panel.place, to, ring.full(), 0b11),
                _ => tma::load(matrix.map, panel.place, to, ring.full()),
            }
        }
    }
}

impl<const PANELS: usize> Engine for Wgmma<PANELS> {
    #[inline(always)]
    fn multiply(source: &impl Source, scheduler: &impl Scheduler, epilogue: &impl Epilogue) {
        hint::needs_hopper();
        if !cluster::SUPPORTED {
            return;
        }
        hint::align_shared::<{ tma::ALIGNMENT }>();
        // What the largest block leaves each thread.
        match PANELS {
            2 => hint::limit_registers::<128>(),
            _ => hint::limit_registers::<168>(),
        }
        let consumers = thread::block_dim_x().saturating_sub(wgmma::THREADS);
        let rows = match Self::MAX_ROWS {
            128 => 128,
            most => (consumers / wgmma::THREADS * PANEL).clamp(128, most),
        };
        let is_line = thread::block_dim_y() == 1 && thread::block_dim_z() == 1;
        assert!(
            is_line && thread::block_dim_x() == Self::threads(rows) && cluster::size() <= 2,
            "the block or the cluster does not suit the engine"
        );
        // SAFETY: the engine has all the shared memory.
        let ring =
            unsafe { Ring::new(Self::buffer_bytes(rows), Self::stage_bytes(rows), consumers) };
        grid::wait_for_producers();
        grid::launch_dependents();

        // The shuffle shows the assembler that this is the same in all lanes.
        match warp::warp_shuffle_idx(thread::thread_idx_x() / WARP_SIZE, 0) {
            warp @ ..4 => {
                wgmma::release_registers::<40>();
                if warp::elect() {
                    Self::produce(ring, [rows, warp], source, scheduler);
                }
            }
            warp => {
                match PANELS {
                    2 => wgmma::claim_registers::<152>(),
                    _ => wgmma::claim_registers::<232>(),
                }
                Self::consume(ring, [rows, warp - 4], source, epilogue);
            }
        }
    }
}
