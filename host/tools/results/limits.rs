//! The most that a result file may hold. Size alone is no bound on memory, since a row of a dozen
//! bytes takes hundreds once it is read. Within these, two files are compared in 1 GB.

use anyhow::{Result, ensure};

pub const MAX_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy)]
pub struct Limit(usize, &'static str);

pub const ROWS: Limit = Limit(400_000, "rows");
pub const FACTS: Limit = Limit(10_000, "facts of the run");
/// Four times a spreadsheet's columns.
pub const SEPARATORS: Limit = Limit(65_536, "separators on a line");

impl Limit {
    pub fn check(self, count: usize) -> Result<()> {
        let Self(most, what) = self;
        ensure!(
            count <= most,
            "there are over {most} {what}, which is the limit"
        );
        Ok(())
    }
}
