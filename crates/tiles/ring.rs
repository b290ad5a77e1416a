//! The stages of shared memory that some warps fill while others multiply.

use crate::Tile;
use rowfuse_device::{
    Packet, SharedSlice, WARP_SIZE, cluster, mbarrier::Mbarrier, shared, thread, warp,
};

/// A stage's two barriers, and then eight words: whether there is a tile, and its fields.
const HEADER_BYTES: u32 = 2 * Mbarrier::BYTES + 32;
/// A warp's barrier, and the word that says where its next tile starts.
const BATON_BYTES: u32 = 2 * Mbarrier::BYTES;

/// A thread's place in the ring. Each stage has a barrier that says it is full, and one that says
/// that every consumer in the cluster is done with it. A tile's first stage also names the tile, so
/// that the tensor cores never wait for a scheduler.
#[derive(Clone, Copy)]
pub struct Ring {
    first: u32,
    stage_bytes: u32,
    scale_bytes: u32,
    stages: u32,
    headers: u32,
    stage: u32,
    /// The parity of the laps so far.
    lap: u32,
}

impl Ring {
    /// The threads that fill each stage.
    pub const FETCHERS: u32 = 3;
    pub const MAX_STAGES: u32 = 6;
    /// The warps that multiply.
    const WARPS: u32 = 8;
    pub const HEADERS_BYTES: u32 =
        Self::MAX_STAGES * HEADER_BYTES + Self::WARPS * BATON_BYTES + HEADER_BYTES;

    /// As many stages as fit in the shared memory after its first `skipped` bytes, each with room for
    /// its panels and its scales. Every thread of the cluster calls this, once.
    ///
    /// # Safety
    /// Nothing else uses that memory.
    #[inline(always)]
    pub unsafe fn new(skipped: u32, [stage_bytes, scale_bytes]: [u32; 2], consumers: u32) -> Self {
        let room = shared::size().saturating_sub(skipped + Self::HEADERS_BYTES);
        let stages = (room / (stage_bytes + scale_bytes).max(1)).min(Self::MAX_STAGES);
        assert!(
            stages >= 2,
            "the launch has too little shared memory for two stages"
        );
        let first = shared::base() + skipped;
        let ring = Self {
            first,
            stage_bytes,
            scale_bytes,
            stages,
            headers: first + stages * (stage_bytes + scale_bytes),
            stage: 0,
            lap: 0,
        };
        let stage = thread::thread_idx_x();
        if stage < stages {
            let own = Self { stage, ..ring };
            own.full().init(Self::FETCHERS);
            let warps = consumers / WARP_SIZE;
            let readers = if scale_bytes > 0 { consumers } else { warps };
            own.empty().init(readers + warps * (cluster::size() - 1));
        }
        if stage < Self::WARPS {
            ring.baton(stage).0.init(1);
        }
        if stage == 0 {
            let [posted, taken] = ring.mailbox().barriers();
            posted.init(1);
            taken.init(Self::FETCHERS);
        }
        cluster::arrive();
        cluster::wait();
        ring
    }

    #[inline(always)]
    pub fn mailbox(&self) -> Mailbox {
        let header = self.headers + Self::HEADERS_BYTES - HEADER_BYTES;
        Mailbox { header, parity: 0 }
    }

    /// The shared memory after the ring.
    #[inline(always)]
    pub fn spare(&self) -> SharedSlice<u32> {
        let used = self.headers + Self::HEADERS_BYTES - shared::base();
        shared::slice().split_at(used as usize / 4).1
    }

    #[inline(always)]
    pub fn address(&self) -> u32 {
        self.first + self.stage * self.stage_bytes
    }

    /// They lie after the last stage's panels, which must stay aligned.
    #[inline(always)]
    pub fn scales(&self) -> u32 {
        self.headers - (self.stage + 1) * self.scale_bytes
    }

    #[inline(always)]
    pub fn full(&self) -> Mbarrier {
        // SAFETY: `new` has set the barriers' memory aside, and has published them.
        unsafe { Mbarrier::at(self.header()) }
    }

    #[inline(always)]
    fn empty(&self) -> Mbarrier {
        // SAFETY: as above.
        unsafe { Mbarrier::at(self.header() + Mbarrier::BYTES) }
    }

    #[inline(always)]
    fn header(&self) -> u32 {
        self.headers + self.stage * HEADER_BYTES
    }

    #[inline(always)]
    fn baton(&self, warp: u32) -> (Mbarrier, u32) {
        let address = self.headers + Self::MAX_STAGES * HEADER_BYTES + warp * BATON_BYTES;
        // SAFETY: as for `full`.
        (unsafe { Mbarrier::at(address) }, address + Mbarrier::BYTES)
    }

    /// Where two warpgroups take turns, a warp waits until its twin in the other has come to its last
    /// step, and goes to the stage after that. `parity` is that of its waits so far.
    #[inline(always)]
    pub fn take_turn(&mut self, warp: u32, parity: u32) {
        let (barrier, word) = self.baton(warp);
        barrier.wait(parity);
        let place = match warp::lane_id() {
            // SAFETY: the word is after the headers.
            0 => unsafe { shared::load_word(word) },
            _ => 0,
        };
        let place = warp::warp_shuffle_idx(place, 0);
        (self.stage, self.lap) = (place / 2, place % 2);
    }

    /// Lets the twin go on from this stage. All earlier ones have been full.
    #[inline(always)]
    pub fn end_turn(&self, warp: u32) {
        let ((barrier, word), is_first) = (self.baton(warp ^ 4), warp::lane_id() == 0);
        if is_first {
            // SAFETY: the word is after the headers.
            unsafe { shared::store_word(word, 2 * self.stage + self.lap) };
        }
        barrier.arrive_if(is_first);
    }

    /// A fetcher waits until this stage is free.
    #[inline(always)]
    pub fn wait_until_empty(&self) {
        self.empty().wait(self.lap ^ 1);
    }

    /// The first fetcher names the tile that starts here, or says that none is left.
    #[inline(always)]
    pub fn write_tile(&self, tile: Option<Tile>) {
        // SAFETY: it is a header.
        unsafe { write_tile(self.header(), tile) };
    }

    /// Each fetcher arrives with the bytes of scales that it copies, and one says that the stage `has_panels`.
    #[inline(always)]
    pub fn announce(&self, has_panels: bool, scale_bytes: u32) {
        let panel_bytes = if has_panels { self.stage_bytes } else { 0 };
        self.full().arrive_expecting(panel_bytes + scale_bytes);
    }

    /// A consumer's warp waits for the next tile.
    #[inline(always)]
    pub fn read_tile(&self) -> (Tile, bool) {
        self.wait_until_full();
        // Only the lane that will release the stage reads it.
        let words = match warp::lane_id() {
            // SAFETY: it is a header.
            0 => unsafe { read_words(self.header()) },
            _ => [[0; 4]; 2],
        };
        // Shuffles show the assembler that each is the same in all lanes.
        tile_of(words.map(|words| words.map(|word| warp::warp_shuffle_idx(word, 0))))
    }

    /// A consumer's warp tells every block of the cluster that it is done with this stage. Every lane
    /// reads a stage's scales, and so speaks for itself in its own block.
    #[inline(always)]
    pub fn release(&self) {
        let lane = warp::lane_id();
        // racecheck sees no order in an arrival through a cluster's address, even the block's own.
        self.empty().arrive_if(lane == 0 || self.scale_bytes > 0);
        let tells_other = lane == 0 && cluster::size() == 2;
        // SAFETY: each block's fetchers stay until it has had these arrivals.
        unsafe { self.empty().arrive_in(cluster::rank() ^ 1, tells_other) };
    }

    /// A consumer waits for the stage's panels.
    #[inline(always)]
    pub fn wait_until_full(&self) {
        self.full().wait(self.lap);
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        let wraps = self.stage + 1 == self.stages;
        self.stage = if wraps { 0 } else { self.stage + 1 };
        self.lap ^= u32::from(wraps);
    }

    /// The place after this one.
    #[inline(always)]
    pub fn next(mut self) -> Self {
        self.advance();
        self
    }

    /// A fetcher's last act. It ends the consumers, and keeps the block alive until no other can
    /// touch its barriers.
    #[inline(always)]
    pub fn close(mut self, is_first: bool) {
        self.wait_until_empty();
        if is_first {
            self.write_tile(None);
        }
        self.announce(false, 0);
        for _ in 1..self.stages {
            self.advance();
            self.wait_until_empty();
        }
    }
}

/// A header with no stage, through which the fetchers get each tile.
pub struct Mailbox {
    header: u32,
    parity: u32,
}

impl Mailbox {
    /// They say that a tile has been posted, and that every fetcher has taken it.
    #[inline(always)]
    fn barriers(&self) -> [Mbarrier; 2] {
        // SAFETY: as for a stage's.
        [0, Mbarrier::BYTES].map(|offset| unsafe { Mbarrier::at(self.header + offset) })
    }

    #[inline(always)]
    pub fn post(&mut self, tile: Option<Tile>) {
        let [posted, taken] = self.barriers();
        self.parity ^= 1;
        taken.wait(self.parity);
        // SAFETY: it is a header.
        unsafe { write_tile(self.header, tile) };
        posted.arrive_if(true);
    }

    #[inline(always)]
    pub fn take(&mut self) -> (Tile, bool) {
        let [posted, taken] = self.barriers();
        posted.wait(self.parity);
        self.parity ^= 1;
        // SAFETY: it is a header.
        let words = unsafe { read_words(self.header) };
        taken.arrive_if(true);
        tile_of(words)
    }
}

/// # Safety
/// For this and the next: [`HEADER_BYTES`] from `header` on are in shared memory, and aligned.
#[inline(always)]
unsafe fn write_tile(header: u32, tile: Option<Tile>) {
    let (it, words) = (tile.unwrap_or_default(), header + 2 * Mbarrier::BYTES);
    // SAFETY: the caller makes the same promise.
    unsafe {
        shared::store(
            words,
            [tile.is_some().into(), it.row, it.column, it.first_step],
        );
        shared::store(words + 16, [it.steps, it.group, it.end_row, it.shift]);
    }
}

#[inline(always)]
unsafe fn read_words(header: u32) -> [Packet; 2] {
    // SAFETY: the caller makes the same promise.
    [0, 16].map(|offset| unsafe { shared::load(header + 2 * Mbarrier::BYTES + offset) })
}

/// With whether there is one. An `Option` would keep the last tile in registers, for its `None`.
#[inline(always)]
fn tile_of(words: [Packet; 2]) -> (Tile, bool) {
    let [
        [is_some, row, column, first_step],
        [steps, group, end_row, shift],
    ] = words;
    let tile = Tile {
        row,
        column,
        end_row,
        shift,
        first_step,
        steps,
        group,
    };
    (tile, is_some != 0)
}
