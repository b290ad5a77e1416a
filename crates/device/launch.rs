//! What the host knows of a kernel, and of the threads that run it.

use core::{fmt, marker::PhantomData};

/// The architectures that the builder makes PTX for.
pub const TARGETS: [&str; 2] = ["sm_80", "sm_90"];

/// The PTX of one kernel.
pub struct Module {
    /// The kernel's name in the PTX, and so in a profiler.
    pub name: &'static str,
    /// Compressed PTX, of this kernel and perhaps of others. The runtime's `Architecture::ptx_of`
    /// gives the text.
    pub archive: &'static &'static [u8],
    /// The most registers that a thread may use on each, if the kernel has a limit.
    pub registers: Option<[u32; TARGETS.len()]>,
}

impl fmt::Debug for Module {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name)
    }
}

/// A kernel whose parameters have the types of the tuple `P`. [`kernel!`](crate::kernel) makes one.
pub struct Kernel<P> {
    module: Module,
    body: Option<fn(&P)>,
    parameters: PhantomData<fn(&P)>,
}

impl<P> Kernel<P> {
    /// # Safety
    /// The module's entry takes these parameters, and does what `body` does.
    #[doc(hidden)]
    pub const unsafe fn new(module: Module, body: Option<fn(&P)>) -> Self {
        Self {
            module,
            body,
            parameters: PhantomData,
        }
    }

    /// Its PTX.
    pub const fn module(&self) -> &Module {
        &self.module
    }

    /// What each thread of a simulator runs. There is none without the feature `sim`.
    pub fn body(&self) -> Option<fn(&P)> {
        self.body
    }
}

/// Sizes or indices in three dimensions. A number, `[x, y]` and `[x, y, z]` convert to sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Dim3 {
    pub x: u32,
    pub y: u32,
    pub z: u32,
}

impl Dim3 {
    /// `x * y * z`, saturated.
    pub fn count(self) -> u64 {
        (u64::from(self.x) * u64::from(self.y)).saturating_mul(self.z.into())
    }
}

impl From<u32> for Dim3 {
    fn from(x: u32) -> Self {
        Self { x, y: 1, z: 1 }
    }
}

impl From<[u32; 2]> for Dim3 {
    fn from([x, y]: [u32; 2]) -> Self {
        Self { x, y, z: 1 }
    }
}

impl From<[u32; 3]> for Dim3 {
    fn from([x, y, z]: [u32; 3]) -> Self {
        Self { x, y, z }
    }
}

impl fmt::Display for Dim3 {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}x{}x{}", self.x, self.y, self.z)
    }
}

/// The threads of a launch, and what they are given.
///
/// ```
/// # use rowfuse_device::Grid;
/// let tiles = Grid::new([100, 40], [32, 8]).with_shared_bytes(4096);
/// assert_eq!(tiles.threads.count(), 256);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Grid {
    /// The blocks in the grid.
    pub blocks: Dim3,
    /// The threads in each block: up to 1024 in all.
    pub threads: Dim3,
    /// The blocks along x that make a cluster. It divides `blocks.x`.
    pub cluster: u32,
    /// The shared memory of each block.
    pub shared_bytes: u32,
    /// Lets the kernel start before the one ahead of it has ended. The body must then call
    /// [`wait_for_producers`](crate::grid::wait_for_producers) before it touches global memory.
    pub dependent: bool,
}

impl Grid {
    /// An ordinary launch with no shared memory.
    pub fn new(blocks: impl Into<Dim3>, threads: impl Into<Dim3>) -> Self {
        Self {
            blocks: blocks.into(),
            threads: threads.into(),
            cluster: 1,
            shared_bytes: 0,
            dependent: false,
        }
    }

    /// Sets the shared memory of each block.
    pub fn with_shared_bytes(self, shared_bytes: u32) -> Self {
        Self {
            shared_bytes,
            ..self
        }
    }

    /// Sets the size of a cluster.
    pub fn with_cluster(self, cluster: u32) -> Self {
        Self { cluster, ..self }
    }

    /// Sets whether the launch is a dependent one.
    pub fn with_dependent(self, dependent: bool) -> Self {
        Self { dependent, ..self }
    }

    /// Why no GPU could run this grid, if none could.
    pub fn broken_rule(&self) -> Option<&'static str> {
        let (blocks, threads) = (self.blocks, self.threads);
        if blocks.count() == 0 || blocks.x >= 1 << 31 || blocks.y.max(blocks.z) >= 1 << 16 {
            Some("a grid has 1 to 2^31 - 1 blocks along x, and 1 to 65535 along y and z")
        } else if !(1..=1024).contains(&threads.count()) || threads.z > 64 {
            Some("a block has 1 to 1024 threads, and at most 64 along z")
        } else if self.cluster == 0 || !blocks.x.is_multiple_of(self.cluster) {
            Some("a grid has whole clusters")
        } else {
            None
        }
    }
}
