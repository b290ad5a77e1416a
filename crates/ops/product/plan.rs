//! Plans for matrix products: the engine, the tiles, and whether to cut K.

use rowfuse_runtime::{Architecture, DeviceInfo, Error, Grid, Result};
use rowfuse_tiles::{Mma, PANEL, Raster, Sharing, Wgmma};
use serde::{Deserialize, Serialize};
use std::fmt;

/// The tensor cores that a kernel drives, and its tiles. Each needs a kernel of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EngineKind {
    /// [`Mma`], with 128 x 128.
    Mma,
    /// [`Wgmma<2>`].
    Wgmma128x128,
    /// [`Wgmma<4>`].
    Wgmma128x256,
    /// [`Wgmma<3, 2>`], which hides its epilogue.
    Wgmma128x192,
    /// [`Wgmma<2, 3>`], which does too.
    Wgmma192x128,
}

impl EngineKind {
    /// The rows and the columns of a tile.
    pub fn tile(self) -> [u32; 2] {
        match self {
            Self::Mma | Self::Wgmma128x128 => [128, 128],
            Self::Wgmma128x256 => [128, 256],
            Self::Wgmma128x192 => [128, 192],
            Self::Wgmma192x128 => [192, 128],
        }
    }

    /// The threads of a block and its shared memory, of the `most` that it may have.
    fn block(self, most: u32) -> (u32, u32) {
        match self {
            Self::Mma => (Mma::THREADS, Mma::SHARED_BYTES),
            _ => (Wgmma::<2>::THREADS, most),
        }
    }
}

/// Where the second block of a cluster has its tile. The two read the factor that they share once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pairing {
    /// There are no clusters.
    Alone,
    /// They share `b`.
    Below,
    /// They share `a`.
    Beside,
}

/// How a product is spread over the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TilePlan {
    pub engine: EngineKind,
    pub pairing: Pairing,
    /// The parts that K is cut into, up to 64, in the rows that are left after the last turn that
    /// fills the GPU. Those rows have a launch of their own, and another that adds up the parts.
    pub parts: u8,
}

impl TilePlan {
    /// What every GPU runs.
    pub const PORTABLE: Self = Self::of(EngineKind::Mma, Pairing::Alone);
    /// What suits a large product on Hopper.
    pub const WIDE: Self = Self::of(EngineKind::Wgmma128x256, Pairing::Below);

    const MAX_PARTS: u8 = 64;

    /// With K in one part.
    pub const fn of(engine: EngineKind, pairing: Pairing) -> Self {
        let parts = 1;
        Self {
            engine,
            pairing,
            parts,
        }
    }

    fn cluster(&self) -> u32 {
        1 + u32::from(self.pairing != Pairing::Alone)
    }
}

impl fmt::Display for TilePlan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([rows, columns], is_portable) = (self.engine.tile(), self.engine == EngineKind::Mma);
        let engine = if is_portable { "mma" } else { "wgmma" };
        let pairing = match self.pairing {
            Pairing::Alone => "",
            Pairing::Below => " cluster=2x1",
            Pairing::Beside => " cluster=1x2",
        };
        write!(formatter, "{engine} {rows}x{columns}{pairing}")?;
        match self.parts {
            1 => Ok(()),
            parts => write!(formatter, " parts={parts}"),
        }
    }
}

/// How a [list on the device](rowfuse_tiles::Listed) cuts a product up, and into at most how many pieces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listing {
    /// The pieces share out the rows.
    Rows(u32),
    /// Each has all the rows, and they share out K.
    Depth(u32),
}

/// All that a product's plan depends on, apart from the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Product {
    /// M, N and K.
    pub size: [usize; 3],
    /// Whether TMA [can read](rowfuse_runtime::TensorMaps::can_map) both factors.
    pub is_mapped: bool,
    /// Whether K may be cut. That needs a workspace, and makes a row's bits depend on M.
    pub may_cut: bool,
    /// The multiprocessors to leave free.
    pub sm_margin: u32,
    /// The only engine that has a kernel, if not all do.
    pub engine: Option<EngineKind>,
    /// Whether the epilogue waits for a matrix of the result's size.
    pub reads_matrix: bool,
    pub listing: Option<Listing>,
}

impl Product {
    /// One whose factors TMA can read, with K in one part.
    pub fn new(m: usize, n: usize, k: usize) -> Self {
        Self {
            size: [m, n, k],
            is_mapped: true,
            may_cut: false,
            sm_margin: 0,
            engine: None,
            reads_matrix: false,
            listing: None,
        }
    }

    /// The launch of a plan, and its scheduler. It fails if the plan does not suit.
    pub fn place(&self, plan: TilePlan, device: &DeviceInfo) -> Result<(Grid, Raster)> {
        if self.size.iter().any(|&len| len > 1 << 30) {
            return Err(Error::invalid("size", "M, N and K must be at most 2^30"));
        }
        if self.sm_margin >= device.multiprocessors {
            let reason = format!(
                "it leaves none of the {} multiprocessors",
                device.multiprocessors
            );
            return Err(Error::invalid("sm_margin", reason));
        }
        if let Some(rule) = self.broken_rule(plan, device) {
            return Err(Error::invalid("plan", rule));
        }
        let tiles = self.raster(plan);
        let turns = self.turns(&tiles, 1.0);
        if turns >= 2f32.powi(31) {
            return Err(Error::invalid("size", "the result has 2^31 tiles or more"));
        }
        let (threads, shared_bytes) = plan.engine.block(device.shared_per_block());
        let clusters = (turns as u32).clamp(1, self.clusters(plan, device));
        let grid = Grid::new(clusters * plan.cluster(), threads)
            .with_cluster(plan.cluster())
            .with_shared_bytes(shared_bytes)
            .with_dependent(device.architecture != Architecture::Sm80);
        Ok((grid, tiles))
    }

    /// The plan that should be fastest.
    pub fn default_plan(&self, device: &DeviceInfo) -> TilePlan {
        let timed = self
            .plans(device)
            .map(|plan| (self.cost(plan, device), plan));
        let best = timed.min_by(|one, other| one.0.total_cmp(&other.0));
        best.map_or(TilePlan::PORTABLE, |(_, plan)| plan)
    }

    /// The plans that are worth timing.
    pub fn plans(&self, device: &DeviceInfo) -> impl Iterator<Item = TilePlan> {
        use {EngineKind::*, Pairing::*};
        let engines: &[_] = match self.takes_wgmma(device) {
            true => &[Wgmma128x256, Wgmma128x192, Wgmma192x128, Wgmma128x128],
            false => &[Mma],
        };
        let whole = (engines.iter()).flat_map(|&engine| {
            [Below, Beside, Alone].map(|pairing| TilePlan::of(engine, pairing))
        });
        let legal = whole.filter(|&plan| self.broken_rule(plan, device).is_none());
        legal
            .flat_map(|plan| [Some(plan), self.cut(plan, device)])
            .flatten()
    }

    /// The rows that keep K whole and the rest, each as a product with its plan. Either may be empty.
    pub(super) fn split(&self, plan: TilePlan, device: &DeviceInfo) -> [(Self, TilePlan); 2] {
        let (whole, [m, n, k]) = (TilePlan { parts: 1, ..plan }, self.size);
        let rows = match plan.parts {
            1 => m,
            _ => m.min(
                self.raster(whole)
                    .rows_in_whole_turns(self.clusters(plan, device)) as usize,
            ),
        };
        let of = |m| Self {
            size: [m, n, k],
            ..*self
        };
        [(of(rows), whole), (of(m - rows), plan)]
    }

    /// The plan with its last turn in as many parts as fill the GPU, if that is several.
    fn cut(&self, plan: TilePlan, device: &DeviceInfo) -> Option<TilePlan> {
        const LEAST_STEPS: u32 = 4;
        if !self.may_cut {
            return None;
        }
        let [_, (rest, _)] = self.split(TilePlan { parts: 2, ..plan }, device);
        let tiles = rest.raster(plan);
        let parts = u64::from(self.clusters(plan, device)).checked_div(tiles.turns())?;
        let most = (tiles.steps_per_tile() / LEAST_STEPS).min(TilePlan::MAX_PARTS.into());
        let parts = parts.min(most.into()) as u8;
        (parts > 1).then_some(TilePlan { parts, ..plan })
    }

    /// About the clock cycles of a multiprocessor.
    fn cost(&self, plan: TilePlan, device: &DeviceInfo) -> f32 {
        let pieces = self
            .split(plan, device)
            .into_iter()
            .filter(|(it, _)| it.size[0] > 0);
        pieces
            .map(|(piece, plan)| piece.cost_of_piece(plan, device))
            .sum()
    }

    fn cost_of_piece(&self, plan: TilePlan, device: &DeviceInfo) -> f32 {
        const LAUNCH: f32 = 7000.0;
        let (tiles, [rows, columns]) = (
            self.raster(plan),
            plan.engine.tile().map(|side| side as f32),
        );
        // A piece's last tile leaves out a panel that it does not need, but a block below it only waits.
        let unused = if plan.pairing == Pairing::Below {
            0.5
        } else {
            0.3
        };
        let work = self.turns(&tiles, unused) / self.clusters(plan, device) as f32;
        // Power bounds a long product, so what a last turn leaves idle is not all lost.
        let turns = if work <= 1.0 {
            1.0
        } else {
            0.6 * work.ceil() + 0.4 * work
        };
        // L2 bounds the speed, or takes the power. Two blocks that share a factor wait for each other,
        // which pays only over several turns.
        let across = plan.engine.tile()[1] << u32::from(plan.pairing == Pairing::Beside);
        let beyond = self.size[1].next_multiple_of(across as usize) - self.size[1];
        let (pairing, fetched) = match plan.pairing {
            // Tiles with a panel beyond the edge fall out of step, and each reads the weights for itself.
            _ if beyond >= PANEL as usize && self.listing.is_some() => (1.3, rows + columns),
            Pairing::Alone => (1.0, rows + columns),
            _ if turns <= 1.0 => (1.01, rows + columns),
            Pairing::Below => (1.0, rows + columns / 2.0),
            Pairing::Beside => (1.0, rows / 2.0 + columns),
        };
        let step = rows * columns / 32.0 + 0.15 * (rows + columns + fetched);
        let steps = match self.listing {
            Some(Listing::Depth(pieces)) => tiles.steps_per_tile().div_ceil(pieces.max(1)),
            _ => tiles.steps_per_tile(),
        };
        let epilogue = rows * columns / if self.reads_matrix { 6.0 } else { 24.0 };
        let (each, last) = match plan.engine {
            EngineKind::Wgmma128x192 | EngineKind::Wgmma192x128 => (0.0, 2.0 * epilogue),
            _ => (epilogue, 0.0),
        };
        let tile = steps as f32 * step + each;
        let summed = f32::from(plan.parts) * self.size[0] as f32 * self.size[1] as f32;
        let adding = LAUNCH + 0.5 * summed / device.multiprocessors as f32;
        LAUNCH + pairing * turns * tile + last + if plan.parts > 1 { adding } else { 0.0 }
    }

    /// Those of all pieces, if each piece of rows leaves this share of a row of tiles unused.
    fn turns(&self, tiles: &Raster, unused: f32) -> f32 {
        let whole = tiles.turns() as f32;
        match self.listing {
            Some(Listing::Rows(pieces @ 2..)) => {
                whole + unused * pieces as f32 * tiles.turns_of(1) as f32
            }
            Some(Listing::Depth(pieces)) => whole * pieces as f32,
            _ => whole,
        }
    }

    fn takes_wgmma(&self, device: &DeviceInfo) -> bool {
        self.is_mapped && device.has_wgmma()
    }

    fn broken_rule(&self, plan: TilePlan, device: &DeviceInfo) -> Option<&'static str> {
        if plan.engine != EngineKind::Mma && !self.takes_wgmma(device) {
            Some("wgmma needs Hopper, and factors whose rows start on multiples of 16 bytes")
        } else if self.engine.is_some_and(|only| only != plan.engine) {
            Some("the operation has no kernel for its engine")
        } else if plan.cluster() > 1
            && (plan.engine == EngineKind::Mma || self.clusters(plan, device) == 0)
        {
            Some("it cannot have clusters")
        } else if plan.parts != 1
            && !(self.may_cut && (2..=TilePlan::MAX_PARTS).contains(&plan.parts))
        {
            Some("K cannot be cut into so many parts")
        } else {
            None
        }
    }

    fn raster(&self, plan: TilePlan) -> Raster {
        let sharing = match plan.pairing {
            Pairing::Alone => Sharing::Neither,
            Pairing::Below => Sharing::B,
            Pairing::Beside => Sharing::A,
        };
        let size = self.size.map(|len| len.min(1 << 30) as u32);
        Raster::new(size, plan.engine.tile(), sharing).cut(0..size[0], plan.parts.into())
    }

    /// Those that run at once. With a margin, no multiprocessor is counted on for two blocks: the
    /// GPU would spread them over the free ones.
    fn clusters(&self, plan: TilePlan, device: &DeviceInfo) -> u32 {
        let usable = device.multiprocessors.saturating_sub(self.sm_margin);
        let block_bytes = Mma::SHARED_BYTES + DeviceInfo::SHARED_RESERVED_PER_BLOCK;
        match (plan.engine, plan.cluster()) {
            (EngineKind::Mma, _) if self.sm_margin == 0 => {
                usable * (device.shared_per_multiprocessor / block_bytes).clamp(1, 2)
            }
            (_, 1) => usable.max(1),
            _ => device.resident_clusters[2].min(usable / 2),
        }
    }
}
