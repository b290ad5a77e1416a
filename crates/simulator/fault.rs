//! What can go wrong, and how it is told.

use rowfuse_device::Grid;
use std::{fmt, panic::Location};

/// A place in a kernel's source, if it is known.
pub type Line = Option<&'static Location<'static>>;

/// Why a launch or a copy stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    #[error("out of bounds: {0}")]
    OutOfBounds(Report),
    #[error("misaligned: {0}")]
    Misaligned(Report),
    #[error("uninitialised: {0}")]
    Uninitialised(Report),
    /// Two threads touch the same memory, one writes it, and nothing orders them.
    #[error("race: {0}")]
    Race(Report),
    /// A barrier, a shuffle or an mbarrier waits for a thread that never comes.
    #[error("deadlock: {0}")]
    Deadlock(Report),
    /// A slot is touched before its asynchronous copy has been waited for.
    #[error("copy in flight: {0}")]
    CopyInFlight(Report),
    /// A dependent launch touches device memory before `wait_for_producers`.
    #[error("early access: {0}")]
    EarlyAccess(Report),
    /// An mbarrier is used before it is published or after its block has exited, or is miscounted.
    #[error("mbarrier misused: {0}")]
    Mbarrier(Report),
    #[error("panic: {0}")]
    Panic(Report),
    #[error("illegal grid: {rule}, in {grid:?}")]
    IllegalGrid { grid: Grid, rule: &'static str },
    #[error("the host has no memory for the threads' stacks: {0}")]
    NoStacks(std::io::Error),
}

/// Who did what.
#[derive(Debug)]
pub struct Report {
    culprit: Option<ThreadName>,
    deed: String,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.culprit {
            Some(thread) => write!(f, "{thread} {}", self.deed),
            None => write!(f, "the host {}", self.deed),
        }
    }
}

/// A thread of the grid. Blocks and threads are counted along x first, then y.
#[derive(Clone, Copy, Debug)]
pub struct ThreadName {
    pub block: u64,
    pub thread: usize,
}

impl fmt::Display for ThreadName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "block {}, thread {}", self.block, self.thread)
    }
}

/// A fault as a detector sees it, without knowing who is running.
#[derive(Clone)]
pub struct Violation {
    pub kind: fn(Report) -> Fault,
    pub deed: String,
}

/// Boxed, so that an access that passes returns one word.
pub type Checked<T = ()> = Result<T, Box<Violation>>;

impl Violation {
    #[cold]
    pub fn new(kind: fn(Report) -> Fault, deed: fmt::Arguments) -> Box<Self> {
        let deed = deed.to_string();
        Box::new(Self { kind, deed })
    }

    /// Adds the culprit's line.
    pub fn at(mut self, line: Line) -> Self {
        if let Some(line) = line {
            self.deed += &format!(" ({line})");
        }
        self
    }

    pub fn by(self, culprit: Option<ThreadName>) -> Fault {
        let deed = self.deed;
        (self.kind)(Report { culprit, deed })
    }
}

/// Returns a [`Violation`] of the given kind. The text continues a sentence about the culprit.
macro_rules! violation {
    ($kind:ident, $($deed:tt)+) => {
        return Err($crate::fault::Violation::new($crate::Fault::$kind, format_args!($($deed)+)))
    };
}
pub(crate) use violation;

/// One access to memory, as a message describes it.
#[derive(Clone, Copy)]
pub struct Access {
    verb: &'static str,
    space: &'static str,
    pub address: u64,
    pub bytes: usize,
}

impl Access {
    pub fn global(verb: &'static str, address: u64, bytes: usize) -> Self {
        Self {
            verb,
            space: "global",
            address,
            bytes,
        }
    }

    pub fn shared(verb: &'static str, address: u32, bytes: usize) -> Self {
        Self {
            space: "shared",
            ..Self::global(verb, address.into(), bytes)
        }
    }

    /// `alignment` is a power of two.
    #[inline]
    pub fn aligned_to(self, alignment: usize) -> Checked<Self> {
        if self.address & (alignment as u64 - 1) != 0 {
            violation!(Misaligned, "{self}, not a multiple of {alignment}");
        }
        Ok(self)
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {} bytes at ", self.verb, self.bytes)?;
        write!(f, "{} address {:#x}", self.space, self.address)
    }
}
