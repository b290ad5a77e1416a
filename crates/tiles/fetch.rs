//! The warpgroup that fills the ring: one thread finds the tiles, and three fetch their panels.

use crate::{PANEL, Panel, Placed, Scheduler, Sharing, Source, Tile, ring::Ring, scaled::ScaleRun};
use rowfuse_device::{
    cluster, hint,
    tma::{self, TensorMap},
    wgmma::PANEL_BYTES,
};

/// Finding a tile takes longer than the ring lasts, so it is done a tile ahead of the fetchers.
#[inline(always)]
pub fn schedule(ring: Ring, scheduler: &impl Scheduler) {
    let mut mailbox = ring.mailbox();
    for tile in scheduler.tiles(ring.spare()) {
        mailbox.post(Some(tile));
    }
    mailbox.post(None);
}

/// Fetcher `index` fills two of a stage's slots, which hold so many `panels` of `a` and then of `b`.
/// One thread could not keep up with them all.
#[inline(always)]
pub fn fetch<S: Source>(
    mut ring: Ring,
    index: u32,
    panels: [u32; 2],
    source: &S,
    sharing: Sharing,
) {
    let (mut mailbox, is_first) = (ring.mailbox(), index == 0);
    while let (tile, true) = mailbox.take() {
        ring.wait_until_empty();
        if is_first {
            ring.write_tile(Some(tile));
        }
        if tile.steps == 0 {
            ring.announce(false, 0);
            ring.advance();
        }
        let (mut step, end) = (tile.first_step, tile.first_step + tile.steps);
        while step < end {
            let stop = source.end_of_run(step).max(step + 1).min(end);
            let [is_a_transposed, is_b_transposed] = source.transposed();
            // A fetcher has few registers, so nothing is worked out ahead.
            let [index, row, column, group] =
                [index, tile.row, tile.column, tile.group].map(hint::unhoisted);
            let tile = Tile {
                row,
                column,
                group,
                ..tile
            };
            let of_b = |index| {
                let route = Route::of(index, panels[1], sharing == Sharing::B);
                route.run(is_b_transposed, || source.b(&tile, index, step))
            };
            let mut first = match index.checked_sub(panels[0]) {
                Some(index) => of_b(index),
                None => Route::of(index, panels[0], sharing == Sharing::A)
                    .run(is_a_transposed, || source.a(&tile, index, step)),
            };
            let mut second = of_b(index + Ring::FETCHERS - panels[0]);
            let mut scales = match source.scales() {
                Some(scales) if S::IS_SCALED => {
                    assert!(step >= scales.steps() || stop <= scales.steps());
                    scales.run(index, &tile, step)
                }
                _ => ScaleRun::NONE,
            };
            for _ in step..stop {
                ring.wait_until_empty();
                ring.announce(is_first, scales.bytes);
                scales.fetch(&ring);
                first.fetch(&ring, index);
                second.fetch(&ring, index + Ring::FETCHERS);
                ring.advance();
            }
            step = stop;
        }
    }
    ring.close(is_first);
}

/// For whom a thread fetches a panel. If two blocks share a factor, each fetches every other for both.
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

    /// The panels from `first` on, along K.
    #[inline(always)]
    fn run<T>(self, is_transposed: bool, first: impl FnOnce() -> Panel<T>) -> Run {
        let mut run = Run {
            route: self,
            map: Placed::EMPTY.map,
            place: [0; 2],
            down: hint::unhoisted(if is_transposed { PANEL } else { 0 }),
        };
        if self != Self::Nobody {
            let Panel { matrix, place } = first();
            assert!(
                matrix.0.has_map,
                "a factor's rows do not start on multiples of 16 bytes"
            );
            (run.map, run.place) = (matrix.0.map, place);
        }
        run
    }
}

/// A fetcher has only a few hundred cycles for each step, so all that it can is worked out here.
struct Run {
    route: Route,
    map: TensorMap,
    place: [u32; 2],
    /// The rows from one panel to the next. If there are none, it is a panel's columns further on.
    down: u32,
}

impl Run {
    /// Starts to fill the stage's panel `slot`, and goes on to the next step.
    #[inline(always)]
    fn fetch(&mut self, ring: &Ring, slot: u32) {
        let to = ring.address() + slot * PANEL_BYTES;
        // SAFETY: an input's box is a panel, and the stage has room for it in both blocks. They have
        // released the stage, and stay until its consumers have released it again.
        unsafe {
            match self.route {
                Route::Nobody => {}
                Route::OwnBlock => tma::load(self.map, self.place, to, ring.full()),
                Route::BothBlocks => tma::multicast(self.map, self.place, to, ring.full(), 0b11),
            }
        }
        let [row, column] = self.place;
        self.place = [
            row.wrapping_add(self.down),
            column.wrapping_add(PANEL - self.down),
        ];
    }
}
