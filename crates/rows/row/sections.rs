//! Sums down the columns that are taken apart for sets of rows, such as the tokens of each sample.

use super::{
    Domain, Partials, PerColumn, Row, Rows, Shape, Slabs, Source, Span, Strips, Team, Tiling,
};
use crate::{Float, Vector};
use rowfuse_device::{cluster, thread};

/// Splits the rows of a problem into sets of one size.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Sections {
    count: u32,
    /// Of each.
    rows: u32,
    /// From one section's first row to the next one's, and from one of its rows to its next.
    section_step: u32,
    row_step: u32,
    /// Those that each has, in a grid that keeps its sums.
    clusters: Slabs,
}

impl Sections {
    /// With `interleaved`, row `i` is in section `i % count`. Otherwise a section's rows lie together.
    ///
    /// # Safety
    /// `count` divides `rows`, which are the domain's. It divides `clusters` too in a grid that keeps its
    /// sums, and those are that grid's.
    pub unsafe fn new(count: u32, rows: u32, interleaved: bool, clusters: u32) -> Self {
        let rows = rows / count;
        let (section_step, row_step) = if interleaved { (1, count) } else { (rows, 1) };
        Self {
            count,
            rows,
            section_step,
            row_step,
            clusters: Slabs::of((clusters / count).max(1)),
        }
    }

    /// It is past the last row once the section has run out.
    pub(super) fn row_of_turn(&self, turn: u32, team: u32) -> u32 {
        let (section, rank) = self.clusters.divide(cluster::index());
        let place = (turn * self.clusters.rows() + rank) * thread::block_dim_y() + team;
        match place < self.rows {
            true => self.row_index(section, place),
            false => self.count * self.rows,
        }
    }

    fn row_index(&self, section: u32, place: u32) -> u32 {
        section * self.section_step + place * self.row_step
    }

    /// The grid's y shares them out.
    #[inline(always)]
    fn for_each(&self, visit: impl Fn(u32)) {
        let mut section = thread::block_idx_y();
        while section < self.count {
            visit(section);
            section += thread::grid_dim_y();
        }
    }

    /// [`Strips::sum_rows`] for each section.
    #[inline(always)]
    pub fn sum_rows<T: Float, const N: usize>(
        &self,
        strips: Strips,
        outputs: [PerSection; N],
        terms: impl Fn(Row, Span<T>) -> [Vector<T>; N],
    ) {
        self.for_each(
            #[inline(always)]
            |section| {
                let row = |own: Row| strips.domain.row(self.row_index(section, own.index));
                let outputs = outputs.map(|output| output.of(section));
                with_rows(strips, self.rows).sum_rows(
                    outputs,
                    #[inline(always)]
                    |own, span| terms(row(own), span),
                );
            },
        );
    }

    /// [`Strips::sum_partials`] for each section.
    pub fn sum_partials<T: Float>(
        &self,
        strips: Strips,
        partials: [Partials; 2],
        outputs: [PerSection; 2],
    ) {
        let each = self.clusters.rows();
        self.for_each(|section| {
            let partials = partials.map(|all| Partials(all.0.starting_at_row(section * each)));
            with_rows(strips, each).sum_partials::<T>(partials, outputs.map(|it| it.of(section)));
        });
    }
}

fn with_rows(mut strips: Strips, rows: u32) -> Strips {
    strips.domain = Domain {
        shape: Shape::new(rows, strips.domain.columns()),
        ..strips.domain
    };
    strips
}

/// An output with a row for each section.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub struct PerSection(Rows);

impl PerSection {
    pub const ABSENT: Self = Self(Rows::ABSENT);

    /// # Safety
    /// `rows` is absent, or has a row for each section, in one slab, as [`Rows::new`] demands.
    pub unsafe fn new(rows: Rows) -> Self {
        Self(rows)
    }

    pub fn is_present(&self) -> bool {
        self.0.is_present()
    }

    fn of(self, section: u32) -> PerColumn {
        PerColumn(self.0.starting_at_row(section))
    }
}

impl Team {
    /// One whose rows, and those of its whole cluster, are all of one section.
    pub fn in_sections(tiling: Tiling, sections: Sections) -> Self {
        let mut team = Self::new(tiling);
        team.sections = Some(sections);
        team
    }
}
