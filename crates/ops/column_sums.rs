//! The arguments and the workspace of sums down the columns.

use crate::{Launch, Placement, Views, all_aligned, plan::StripGrid};
use rowfuse_device::WARP_SIZE;
use rowfuse_rows::{Domain, Framing, Partials, Sections, Shape, Strips};
use rowfuse_runtime::{DType, Matrix};

impl Placement {
    /// The f32 values that one matrix of partial sums takes, wherever the leader lies.
    #[inline]
    pub fn partial_values(&self) -> usize {
        let slack = 4 * usize::from(self.tiling.framing == Framing::Shifted);
        let stride = (self.tiling.shape.columns as usize).next_multiple_of(4) + slack;
        usize::from(self.fused) * (self.tiling.clusters as usize * stride + slack)
    }
}

impl Views {
    /// All the rows, for a kernel that does not keep its sums.
    pub fn one_section(&self) -> Sections {
        // SAFETY: 1 divides any number of rows.
        unsafe { Sections::new(1, self.domain().rows(), false, 1) }
    }

    /// Strips that no block takes.
    pub fn no_strips(&self) -> Strips {
        // SAFETY: nothing is summed.
        unsafe { Strips::new(self.domain(), false, WARP_SIZE, 0) }
    }
}

impl Launch<'_> {
    /// A part of the scratch for each output, if the plan keeps its sums. Row `i` has the alignment of
    /// row `i` of the leader: a block that stores spans cut for that row relies on it unchecked.
    pub fn partials<const N: usize>(
        &self,
        leader: Matrix,
        outputs: [Option<impl Into<Matrix>>; N],
    ) -> [Partials; N] {
        let (placement, columns) = (self.placement, leader.columns);
        let (first, stride) = match placement.tiling.framing {
            Framing::Shifted => (
                leader.address / leader.dtype.size() as u64 % 4,
                columns as i64 + (leader.flattened().row_stride.wrapping_sub(columns as i64) & 3),
            ),
            _ => (0, columns.next_multiple_of(4) as i64),
        };
        let mut next = self.scratch + 4 * first;
        outputs.map(|output| {
            let matrix = output.filter(|_| placement.fused).map(|_| {
                let (address, rows) = (next, placement.tiling.clusters as usize);
                next += 4 * placement.partial_values() as u64;
                Matrix::new(address, DType::F32, rows, columns).with_row_stride(stride)
            });
            // SAFETY: it reaches a kernel only through a launch whose caller has asked for this scratch.
            unsafe { Partials::new(self.views.rows(matrix)) }
        })
    }

    /// For the blocks of `grid`, which sum over the problem's rows into `outputs`.
    pub fn strips_over_rows<const N: usize>(
        &self,
        grid: &StripGrid,
        outputs: [Option<impl Into<Matrix>>; N],
    ) -> Strips {
        self.strips(self.views.domain(), grid, outputs)
    }

    /// For the kernel that adds up the partial sums, on the placement's `sums_alone`.
    pub fn strips_over_partials<const N: usize>(
        &self,
        outputs: [Option<impl Into<Matrix>>; N],
    ) -> Strips {
        let shape = Shape::new(self.placement.tiling.clusters, self.problem.shape.columns);
        // SAFETY: that is the shape of the partial sums.
        let domain = unsafe { Domain::new(shape, self.views.precision()) };
        self.strips(domain, &self.placement.sums_alone, outputs)
    }

    /// The problem's sections, for the main kernel and the sums. Their rows take turns if they are
    /// `interleaved`, and else lie together.
    pub fn sections(&self, interleaved: bool) -> Sections {
        let (count, clusters) = (self.problem.sections, self.placement.tiling.clusters);
        // SAFETY: a plan that keeps its sums has as many clusters for each.
        unsafe { Sections::new(count, self.problem.shape.rows, interleaved, clusters) }
    }

    fn strips<const N: usize>(
        &self,
        domain: Domain,
        grid: &StripGrid,
        outputs: [Option<impl Into<Matrix>>; N],
    ) -> Strips {
        let aligned = self.problem.framing == Framing::Aligned
            && all_aligned(self.problem.lanes() as usize, outputs);
        // SAFETY: the planner made the grid for these strips.
        unsafe { Strips::new(domain, aligned, grid.across, grid.blocks) }
    }
}
