//! The main loop on Hopper. One warpgroup fetches panels with TMA, and two multiply them.

use crate::{
    Engine, Epilogue, Factor, Fragment, PANEL, Scales, Scheduler, Source, Tile, Writer, fetch,
    ring::Ring,
};
use core::array;
use rowfuse_device::{
    WARP_SIZE, cluster, grid, hint,
    math::fma,
    shared, thread, tma, warp,
    wgmma::{self, Descriptor, PANEL_BYTES, Sums},
};

/// Hopper's engine, for tiles that are `PANELS` panels wide: 2, 3 or 4. It should have all the shared memory. Every factor needs a tensor
/// map, and so rows that start on multiples of 16 bytes.
///
/// A warpgroup multiplies `OWN` panels of `a`, and has registers for six panels of sums. With one, the
/// two warpgroups share a tile of 128 rows, and the tensor cores rest during its epilogue. With more,
/// each has tiles of its own, and one's epilogue runs while the other multiplies.
pub struct Wgmma<const PANELS: usize, const OWN: usize = 1>;

impl<const PANELS: usize, const OWN: usize> Wgmma<PANELS, OWN> {
    const TAKES_TURNS: bool = OWN > 1;
    /// The rows of a tile.
    pub const ROWS: u32 = PANEL * if Self::TAKES_TURNS { OWN as u32 } else { 2 };
    /// The threads of a block.
    pub const THREADS: u32 = 3 * wgmma::THREADS;
    /// The buffers of each warp's [`Writer`]. Narrower tiles gain more from a further stage.
    const BUFFERS: u32 = if PANELS == 4 { 2 } else { 1 };
    const WARP_BYTES: u32 = Self::BUFFERS * Writer::BUFFER_BYTES;
    /// The panels of `a`, and then those of `b`.
    const STAGE_BYTES: u32 = (Self::ROWS / PANEL + PANELS as u32) * PANEL_BYTES;

    /// What a stage has beside its panels.
    fn scale_bytes<S: Source>(_: &S) -> u32 {
        const { assert!(!S::IS_SCALED || PANELS == 4, "FP8 needs the widest tiles") }
        if S::IS_SCALED { Scales::STAGE_BYTES } else { 0 }
    }

    /// `warp` counts the consumers' warps.
    #[inline(always)]
    fn consume<S: Source, E: Epilogue>(mut ring: Ring, warp: u32, source: &S, epilogue: &E) {
        let (waiting, top) = match Self::TAKES_TURNS {
            true => (0, warp % 4 * Fragment::ROWS),
            // A step's sums have the registers in which fragments would wait.
            false if S::IS_SCALED => (0, warp * Fragment::ROWS),
            false => (PANELS as u32 - Self::BUFFERS, warp * Fragment::ROWS),
        };
        let buffers = shared::base() + warp * Self::WARP_BYTES;
        // SAFETY: the ring has left room for each warp's buffers.
        let writer = &mut unsafe { Writer::through(buffers, Self::BUFFERS, waiting) };
        // The first warpgroup starts, and the second waits for its turn.
        let mut parity = 0;
        if warp >= 4 {
            Self::take_turn(&mut ring, warp, &mut parity);
        }
        while let (tile, true) = ring.read_tile() {
            let (ring, tile) = (&mut ring, &tile);
            // The layouts are part of the instruction.
            let sums = match source.transposed() {
                _ if S::IS_SCALED => Self::sum_scaled(ring, warp, tile, source),
                _ if tile.steps == 0 => Self::skip(ring, warp),
                [false, false] => Self::sum::<S::Element, false, false>(ring, warp, tile, writer),
                [false, true] => Self::sum::<S::Element, false, true>(ring, warp, tile, writer),
                [true, false] => Self::sum::<S::Element, true, false>(ring, warp, tile, writer),
                [true, true] => Self::sum::<S::Element, true, true>(ring, warp, tile, writer),
            };
            writer.flush_all();
            if E::ROUNDS_FIRST {
                Self::finish_rounded::<S::Element>(tile, top, &sums, epilogue, writer);
            } else {
                // No loop: the compiler might not unroll it, and registers cannot be indexed.
                Self::finish(tile, top, sums.first(), epilogue, writer);
                Self::finish(tile, top + PANEL, sums.get(1), epilogue, writer);
                Self::finish(tile, top + 2 * PANEL, sums.get(2), epilogue, writer);
            }
            Self::take_turn(ring, warp, &mut parity);
            if S::IS_SCALED {
                // Or an epilogue's last branch leads straight back, and the ring counts as divergent.
                warp::sync_warp();
            }
        }
        Self::end_turn(ring, warp);
        writer.flush_all();
        tma::wait_for_stores::<0>();
    }

    #[inline(always)]
    fn finish(
        tile: &Tile,
        down: u32,
        sums: Option<&[Sums; PANELS]>,
        epilogue: &impl Epilogue,
        writer: &mut Writer,
    ) {
        if let Some(sums) = sums {
            // What follows from these would otherwise be worked out once, and hold registers.
            let [column, group] = [tile.column, tile.group].map(hint::unhoisted);
            Tile {
                column,
                group,
                ..*tile
            }
            .finish(down, sums, epilogue, writer);
        }
    }

    /// In 16 bits the strips leave half their registers free, and can go round in a short loop.
    #[inline(always)]
    fn finish_rounded<T: Factor>(
        tile: &Tile,
        top: u32,
        sums: &[[Sums; PANELS]; OWN],
        epilogue: &impl Epilogue,
        writer: &mut Writer,
    ) {
        let mut strips = sums.map(|strip| {
            strip.map(|values| {
                Fragment {
                    values,
                    place: [0; 2],
                }
                .pack::<T>()
            })
        });
        for own in 0..hint::unhoisted(OWN as u32) {
            let sums = strips[0].map(|words| array::from_fn(|at| T::unpack(words[at / 2], at % 2)));
            Self::finish(tile, top + own * PANEL, Some(&sums), epilogue, writer);
            strips = array::from_fn(|own| {
                strips
                    .get(own + 1)
                    .copied()
                    .unwrap_or([[hint::unhoisted(0); _]; _])
            });
        }
    }

    #[inline(always)]
    fn take_turn(ring: &mut Ring, warp: u32, parity: &mut u32) {
        if Self::TAKES_TURNS {
            ring.take_turn(warp, *parity);
            *parity ^= 1;
        }
    }

    #[inline(always)]
    fn end_turn(next: Ring, warp: u32) {
        if Self::TAKES_TURNS {
            next.end_turn(warp);
        }
    }

    /// The sums of a tile with no step. A way round the loop that met its last wait would make the
    /// assembler wait for every product.
    #[inline(always)]
    fn skip(ring: &mut Ring, warp: u32) -> [[Sums; PANELS]; OWN] {
        ring.release();
        ring.advance();
        Self::end_turn(*ring, warp);
        // The assembler would set plain zeros ahead of every tile.
        [[[f32::from_bits(warp::warp_shuffle_idx(0, 0)); _]; _]; _]
    }

    /// One tile's sums. The next step's products start before the last one's have ended.
    #[inline(always)]
    fn sum<T: Factor, const A_TRANSPOSED: bool, const B_TRANSPOSED: bool>(
        ring: &mut Ring,
        warp: u32,
        tile: &Tile,
        writer: &mut Writer,
    ) -> [[Sums; PANELS]; OWN] {
        let (mut sums, mut last) = ([[[0.0; _]; _]; _], *ring);
        Self::start_step::<T, A_TRANSPOSED, B_TRANSPOSED>(ring, warp, &mut sums, true);
        ring.advance();
        // A last panel beyond the tile's rows is left out. That takes a loop of its own, since a
        // branch among the products makes the assembler wait for them.
        let top = tile.row + (Self::first_panel(warp) + OWN as u32 - 1) * PANEL;
        let [whole, short] = if top < tile.end_row {
            [tile.steps, 1]
        } else {
            [1, tile.steps]
        };
        Self::go_on::<T, A_TRANSPOSED, B_TRANSPOSED>(
            [ring, &mut last],
            warp,
            whole,
            &mut sums,
            writer,
        );
        Self::go_on::<T, A_TRANSPOSED, B_TRANSPOSED>(
            [ring, &mut last],
            warp,
            short,
            &mut sums[..OWN - 1],
            writer,
        );
        if tile.steps == 1 {
            Self::end_turn(*ring, warp);
        }
        wgmma::wait::<0>(sums.as_flattened_mut());
        last.release();
        sums
    }

    /// The steps after the first. `last` is the stage of the one before.
    #[inline(always)]
    fn go_on<T: Factor, const A_TRANSPOSED: bool, const B_TRANSPOSED: bool>(
        [ring, last]: [&mut Ring; 2],
        warp: u32,
        steps: u32,
        sums: &mut [[Sums; PANELS]],
        writer: &mut Writer,
    ) {
        for step in 1..steps {
            if Self::TAKES_TURNS && step + 1 == steps {
                hint::rarely();
                // Or the twin could come round to this stage, and take its last lap for its next.
                ring.wait_until_full();
                ring.next().end_turn(warp);
            }
            Self::start_step::<T, A_TRANSPOSED, B_TRANSPOSED>(ring, warp, sums, false);
            wgmma::wait::<1>(sums.as_flattened_mut());
            last.release();
            if !Self::TAKES_TURNS && step <= 5 {
                hint::rarely();
                match step {
                    2 => writer.flush(0),
                    5 => writer.flush(1),
                    _ => {}
                }
            }
            *last = *ring;
            ring.advance();
        }
    }

    /// The first of a warp's panels of `a`.
    #[inline(always)]
    fn first_panel(warp: u32) -> u32 {
        if Self::TAKES_TURNS { 0 } else { warp / 4 }
    }

    /// The same in FP8, whose tensor cores keep too few bits for a long K. So each step has sums of its
    /// own, which a warpgroup scales and adds up while the other multiplies.
    #[inline(always)]
    fn sum_scaled<S: Source>(
        ring: &mut Ring,
        warp: u32,
        tile: &Tile,
        source: &S,
    ) -> [[Sums; PANELS]; OWN] {
        let scaled = source.scales().map_or(0, |scales| scales.steps());
        let scaled = scaled.saturating_sub(tile.first_step).min(tile.steps);
        let offsets = Scales::offsets(tile, warp * Fragment::ROWS);
        let (mut sums, mut own) = ([[[0.0; _]; _]; _], [[0.0; _]; 2]);
        if tile.steps == 0 {
            ring.release();
            ring.advance();
        }
        for _ in 0..scaled {
            ring.wait_until_full();
            let scales = Scales::read(ring, offsets);
            Self::add_step(
                ring,
                warp,
                (&mut sums[0], &mut own),
                scales,
                |[a, b], own, adds| {
                    // SAFETY: see `add_step`.
                    unsafe { wgmma::multiply_add_e4m3(a, b, own, adds) }
                },
            );
        }
        // An adapter's steps are in 16 bits. Added in place, they would make the assembler copy the sums.
        for _ in scaled..tile.steps {
            ring.wait_until_full();
            Self::add_step(
                ring,
                warp,
                (&mut sums[0], &mut own),
                [[1.0; 2]; 2],
                |[a, b], own, adds| {
                    // SAFETY: see `add_step`.
                    unsafe {
                        wgmma::multiply_add::<2, false, false>(S::Element::HALF, a, b, own, adds)
                    }
                },
            );
        }
        sums
    }

    /// `multiply` gets panels that the stage has, and sums that are read only after the wait.
    #[inline(always)]
    fn add_step(
        ring: &mut Ring,
        warp: u32,
        (sums, own): (&mut [Sums; PANELS], &mut [Sums; 2]),
        scales: [[f32; 2]; 2],
        multiply: impl Fn([Descriptor; 2], &mut [Sums; 2], bool),
    ) {
        let halves = sums.as_chunks_mut::<2>().0;
        for half in 0..2 {
            let panels =
                [warp / 4, 2 + 2 * half as u32].map(|it| ring.address() + it * PANEL_BYTES);
            // The other half's additions come first, which frees their registers.
            wgmma::fence(&mut halves[1 - half]);
            for quarter in 0..4 {
                let factors = panels.map(|first| Descriptor::new(first, false, quarter));
                multiply(factors, own, quarter > 0);
            }
            wgmma::commit();
            wgmma::wait::<0>(own);
            if half == 1 {
                ring.release();
            }
            halves[half] = [0, 1].map(|panel| {
                array::from_fn(|at| {
                    fma(
                        own[panel][at],
                        scales[half][at / 2 % 2],
                        halves[half][panel][at],
                    )
                })
            });
        }
        ring.advance();
    }

    /// A first step spares the clearing of the sums.
    #[inline(always)]
    fn start_step<T: Factor, const A_TRANSPOSED: bool, const B_TRANSPOSED: bool>(
        ring: &Ring,
        warp: u32,
        sums: &mut [[Sums; PANELS]],
        is_first: bool,
    ) {
        let panel = |index: u32| ring.address() + index * PANEL_BYTES;
        ring.wait_until_full();
        wgmma::fence(if is_first {
            &mut []
        } else {
            sums.as_flattened_mut()
        });
        for quarter in 0..4 {
            let b = Descriptor::new(panel(Self::ROWS / PANEL), B_TRANSPOSED, quarter);
            for (own, sums) in (Self::first_panel(warp)..).zip(&mut *sums) {
                let a = Descriptor::new(panel(own), A_TRANSPOSED, quarter);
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
        }
        wgmma::commit();
    }
}

impl<const PANELS: usize, const OWN: usize> Engine for Wgmma<PANELS, OWN> {
    #[inline(always)]
    fn multiply(source: &impl Source, scheduler: &impl Scheduler, epilogue: &impl Epilogue) {
        const { assert!(matches!(OWN, 1..=3) && OWN * PANELS <= 6) }
        hint::needs_hopper();
        if !cluster::SUPPORTED {
            return;
        }
        hint::align_shared::<{ tma::ALIGNMENT }>();
        // What the block leaves each thread.
        hint::limit_registers::<168>();
        let is_line = thread::block_dim_y() == 1 && thread::block_dim_z() == 1;
        assert!(
            is_line && thread::block_dim_x() == Self::THREADS && cluster::size() <= 2,
            "the block or the cluster does not suit the engine"
        );
        let readers = wgmma::THREADS * if Self::TAKES_TURNS { 1 } else { 2 };
        let stage_bytes = [Self::STAGE_BYTES, Self::scale_bytes(source)];
        // SAFETY: the engine has all the shared memory.
        let ring = unsafe { Ring::new(8 * Self::WARP_BYTES, stage_bytes, readers) };
        tma::prefetch_maps();
        grid::wait_for_producers();
        grid::launch_dependents();

        // The shuffle shows the assembler that this is the same in all lanes.
        match warp::warp_shuffle_idx(thread::thread_idx_x() / WARP_SIZE, 0) {
            warp @ ..4 => {
                wgmma::release_registers::<40>();
                scheduler.prepare(ring.spare(), wgmma::THREADS);
                thread::sync_named::<1>(wgmma::THREADS);
                match (warp::elect(), warp) {
                    (false, _) => {}
                    (_, Ring::FETCHERS) => fetch::schedule(ring, scheduler),
                    (_, index) => {
                        let panels = [Self::ROWS / PANEL, PANELS as u32];
                        fetch::fetch(ring, index, panels, source, scheduler.sharing());
                    }
                }
            }
            warp => {
                wgmma::claim_registers::<232>();
                Self::consume(ring, warp - 4, source, epilogue);
            }
        }
    }
}
