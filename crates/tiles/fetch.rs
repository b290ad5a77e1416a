//! How one of a block's producers brings its panels to the ring.

use crate::{PANEL, Panel, Placed, ring::Ring};
use rowfuse_device::{
    cluster,
    tma::{self, TensorMap},
    wgmma::PANEL_BYTES,
};

/// For whom a producer fetches a panel. If two blocks share a factor, each fetches every other for both.
#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Nobody,
    OwnBlock,
    BothBlocks,
}

impl Route {
    /// That of panel `index`, of a factor that has `count`.
    #[inline(always)]
    pub fn of(index: u32, count: u32, is_shared: bool) -> Self {
        match is_shared && cluster::size() == 2 {
            _ if index >= count => Self::Nobody,
            false => Self::OwnBlock,
            true if index % 2 == cluster::rank() => Self::BothBlocks,
            true => Self::Nobody,
        }
    }

    /// The panels from `first` on, along K.
    #[inline(always)]
    pub fn run<T>(self, is_transposed: bool, first: impl FnOnce() -> Panel<T>) -> Run {
        let mut run = Run {
            route: self,
            map: Placed::EMPTY.map,
            place: [0; 2],
            stride: if is_transposed {
                [PANEL, 0]
            } else {
                [0, PANEL]
            },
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

/// A producer has only a few hundred cycles for each step, so all that it can is worked out here.
pub struct Run {
    route: Route,
    map: TensorMap,
    place: [u32; 2],
    stride: [u32; 2],
}

impl Run {
    /// Starts to fill the stage's panel `slot`, and goes on to the next step.
    #[inline(always)]
    pub fn fetch(&mut self, ring: &Ring, slot: u32) {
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
        self.place = [0, 1].map(|axis| self.place[axis].wrapping_add(self.stride[axis]));
    }
}
