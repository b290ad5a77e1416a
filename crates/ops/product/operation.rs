//! The path of a product's call: check the operands, choose a plan, launch.

use super::{EngineKind, Product, TilePlan};
use crate::{
    Operands, Plan, Schedule,
    launch::select,
    operation::{check_memory, padded_bytes},
};
use rowfuse_device::WARP_SIZE;
use rowfuse_rows::Entries;
use rowfuse_runtime::{DType, Device, Error, Grid, Matrix, Result, Stream, TensorMaps};
use rowfuse_tiles::{Fragment, PANEL, Raster};
use std::cell::RefCell;

/// What a product adds to its declaration. [`product_operation!`](crate::product_operation) then
/// makes it an [`Operation`](crate::Operation).
///
/// # Safety
/// With operands that pass [`product`](Self::product), the kernels touch no other memory.
pub unsafe trait ProductKernels: Operands {
    /// Changes whenever the kernels do, so that tuned plans do not outlive them.
    const BUILD: &'static str = "";

    /// Checks the shapes and the types, and sums them up. The options are added afterwards.
    fn product(&self) -> Result<Product>;

    /// The workspace that it needs for further kernels. Its product's K must then not be cut.
    fn scratch_bytes(&self, _: &Device) -> Result<usize> {
        Ok(0)
    }

    /// Fills the kernels' arguments and launches them.
    ///
    /// # Safety
    /// The operands are live and have passed every check, and `launch` was made for them.
    unsafe fn queue(&self, launch: &ProductLaunch) -> Result<()>;
}

/// A product that has been checked and planned.
#[non_exhaustive]
pub struct ProductLaunch<'a> {
    pub stream: &'a Stream,
    pub plan: TilePlan,
    pub tiles: Raster,
    /// If K is cut: room for an f32 result of each part, with [`Raster::part_rows`] rows.
    pub parts: Option<Matrix>,
    /// The address of the [scratch](ProductKernels::scratch_bytes), a multiple of 16.
    pub scratch: u64,
    grid: Grid,
    sm_margin: u32,
}

impl ProductLaunch<'_> {
    /// A further product of the same operation, by its default plan and with K whole.
    pub fn another(&self, mut product: Product) -> Result<Self> {
        (product.sm_margin, product.may_cut) = (self.sm_margin, false);
        let device = self.stream.device();
        let mut placed = Placed::new(product, default_plan(&product, device), device)?;
        placed.grid.dependent = self.grid.dependent;
        Ok(placed.launch(self.stream, self.scratch))
    }

    /// The clusters among which the tiles are shared.
    pub fn clusters(&self) -> u32 {
        self.grid.blocks.x / self.grid.cluster
    }

    /// Queues a kernel that waits for the one before it, unless it has no block.
    ///
    /// # Safety
    /// The arguments describe live memory.
    pub unsafe fn beside<Args: Copy>(
        &self,
        entries: &Entries<Args>,
        dtype: DType,
        grid: Grid,
        args: Args,
    ) -> Result<()> {
        if grid.blocks.count() == 0 {
            return Ok(());
        }
        let grid = grid.with_dependent(self.grid.dependent);
        // SAFETY: the caller makes the same promise.
        unsafe { crate::launch_entry(self.stream, entries, dtype, &grid, args) }
    }

    /// Queues the kernel that multiplies, unless there is no tile.
    ///
    /// # Safety
    /// The entries have the plan's engine, and the arguments describe live memory, with these maps.
    pub unsafe fn main<Args: Copy>(
        &self,
        entries: &Entries<Args>,
        dtype: DType,
        args: Args,
        maps: &TensorMaps,
    ) -> Result<()> {
        if self.tiles.turns() == 0 {
            return Ok(());
        }
        let kernel = select(entries, dtype, &args)?;
        // SAFETY: the entry was selected for these arguments, and the caller vouches for the rest.
        unsafe {
            self.stream
                .launch_with_maps(kernel, &self.grid, &(args,), maps)
        }
    }

    /// Queues a kernel that calls [`rowfuse_tiles::sum_parts`] on the parts.
    ///
    /// # Safety
    /// The arguments describe live memory.
    pub unsafe fn sum<Args: Copy>(
        &self,
        entries: &Entries<Args>,
        dtype: DType,
        args: Args,
    ) -> Result<()> {
        const WARPS: u32 = 4;
        let across = self
            .parts
            .map_or(1, |parts| (parts.columns as u32).div_ceil(PANEL));
        let fragments = (self.tiles.part_rows() / Fragment::ROWS).saturating_mul(across);
        let grid = Grid::new(fragments.div_ceil(WARPS), WARPS * WARP_SIZE);
        // SAFETY: the caller makes the same promise.
        unsafe { self.beside(entries, dtype, grid, args) }
    }
}

/// A plan, worked out for a call.
struct Placed {
    product: Product,
    plan: TilePlan,
    grid: Grid,
    tiles: Raster,
}

impl Placed {
    fn new(product: Product, plan: TilePlan, device: &Device) -> Result<Self> {
        let (grid, tiles) = product.place(plan, device.info())?;
        Ok(Self {
            product,
            plan,
            grid,
            tiles,
        })
    }

    fn of(operation: &impl ProductKernels, device: &Device) -> Result<Self> {
        let product = product(operation)?;
        if product.engine.is_some() && !device.info().has_wgmma() {
            return Err(Error::invalid(
                "device",
                "this operation has kernels only for Hopper",
            ));
        }
        let Some(given) = operation.launch_options().plan else {
            return Self::new(product, default_plan(&product, device), device);
        };
        let refusal = || Error::invalid("plan", "a product's plan follows from its `tiles`");
        let mut placed = Self::new(product, given.tiles.ok_or_else(refusal)?, device)?;
        placed.grid.dependent &= given.dependent_launch;
        let dependent_launch = given.dependent_launch;
        match given
            == (Plan {
                dependent_launch,
                ..placed.as_plan()
            }) {
            true => Ok(placed),
            false => Err(refusal()),
        }
    }

    fn as_plan(&self) -> Plan {
        Plan {
            schedule: Schedule::Persistent,
            threads: self.grid.threads.x,
            teams: 1,
            cluster: self.grid.cluster,
            stages: 1,
            blocks_per_multiprocessor: (self.plan.engine != EngineKind::Mma).into(),
            dependent_launch: self.grid.dependent,
            second_pass: self.plan.parts > 1,
            tiles: Some(self.plan),
        }
    }

    /// With no address yet.
    fn parts(&self) -> Option<Matrix> {
        let rows = usize::from(self.plan.parts) * self.tiles.part_rows() as usize;
        // Whole packets, for wide accesses.
        let columns = self.product.size[1].next_multiple_of(4);
        (self.plan.parts > 1).then(|| Matrix::new(0, DType::F32, rows, columns))
    }

    /// The rows that keep K whole, and the rest.
    fn split(&self, device: &Device) -> Result<[Self; 2]> {
        let [whole, rest] = self
            .product
            .split(self.plan, device.info())
            .map(|(product, plan)| {
                let mut piece = Self::new(product, plan, device)?;
                piece.grid.dependent = self.grid.dependent;
                Ok::<_, Error>(piece)
            });
        let (whole, mut rest) = (whole?, rest?);
        let rows = whole.tiles.rows().end..self.tiles.rows().end;
        rest.tiles = rest.tiles.cut(rows, rest.plan.parts.into());
        Ok([whole, rest])
    }

    /// If K is cut, `scratch` has room for the parts.
    fn launch<'a>(&self, stream: &'a Stream, scratch: u64) -> ProductLaunch<'a> {
        let mut parts = self.parts();
        parts.iter_mut().for_each(|parts| parts.address = scratch);
        ProductLaunch {
            stream,
            plan: self.plan,
            tiles: self.tiles,
            parts,
            scratch,
            grid: self.grid,
            sm_margin: self.product.sm_margin,
        }
    }

    fn workspace_bytes(&self) -> usize {
        self.parts()
            .map_or(0, |parts| padded_bytes(parts.rows * parts.columns))
    }
}

/// Weighing the plans takes half as long as a launch, so each thread remembers its last few choices.
fn default_plan(product: &Product, device: &Device) -> TilePlan {
    type Choice = ((Product, u64), TilePlan);
    thread_local! {
        // Constant, and with nothing to drop, so that a thread's first call does not allocate.
        static RECENT: RefCell<[Option<Choice>; 48]> = const { RefCell::new([None; _]) };
    }
    let key = (*product, device.id());
    RECENT.with_borrow_mut(|recent| {
        if let Some((_, plan)) = recent.iter().flatten().find(|(known, _)| *known == key) {
            return *plan;
        }
        recent.rotate_right(1);
        recent[0]
            .insert((key, product.default_plan(device.info())))
            .1
    })
}

fn product(operation: &impl ProductKernels) -> Result<Product> {
    let (mut product, options) = (operation.product()?, operation.launch_options());
    product.may_cut &= !options.batch_invariant;
    product.sm_margin = options.sm_margin;
    Ok(product)
}

fn scratch_bytes(operation: &impl ProductKernels, device: &Device) -> Result<usize> {
    Ok(padded_bytes(operation.scratch_bytes(device)?.div_ceil(4)))
}

pub fn plan(operation: &impl ProductKernels, device: &Device) -> Result<Plan> {
    Placed::of(operation, device).map(|placed| placed.as_plan())
}

pub fn workspace_bytes(operation: &impl ProductKernels, device: &Device) -> Result<usize> {
    match Placed::of(operation, device)? {
        whole if whole.plan.parts == 1 => scratch_bytes(operation, device),
        cut => Ok(cut.split(device)?[1].workspace_bytes()),
    }
}

pub fn candidates(operation: &impl ProductKernels, device: &Device) -> Result<Vec<Plan>> {
    let product = product(operation)?;
    let default = product.default_plan(device.info());
    let others = product.plans(device.info()).filter(|plan| *plan != default);
    let all = [default].into_iter().chain(others);
    all.map(|plan| Ok(Placed::new(product, plan, device)?.as_plan()))
        .collect()
}

pub fn tuning_key<K: ProductKernels>(operation: &K) -> Result<(&'static str, String)> {
    let Product {
        size: [m, n, k],
        is_mapped,
        may_cut,
        sm_margin,
        ..
    } = product(operation)?;
    let mut key = format!(
        "{} {m}x{n}x{k} mapped={is_mapped} cut={may_cut} margin={sm_margin}",
        K::NAME
    );
    operation.each_operand(|operand, matrix| {
        if let Some(matrix) = matrix.filter(|matrix| matrix.dtype != DType::U8) {
            key += &format!(" {}={}[{}]", operand.name, matrix.dtype, matrix.columns);
        }
        Ok(())
    })?;
    Ok((K::BUILD, key))
}

/// # Safety
/// As for [`Operation::launch`](crate::Operation::launch).
pub unsafe fn launch(operation: &impl ProductKernels, stream: &Stream) -> Result<()> {
    let placed = Placed::of(operation, stream.device())?;
    if placed.plan.parts == 1 {
        let scratch = check_memory(operation, scratch_bytes(operation, stream.device())?)?;
        // SAFETY: the caller vouches for the memory, and all else has been checked.
        return unsafe { operation.queue(&placed.launch(stream, scratch)) };
    }
    let [whole, rest] = placed.split(stream.device())?;
    let scratch = check_memory(operation, rest.workspace_bytes())?;
    // SAFETY: as above.
    unsafe {
        operation.queue(&whole.launch(stream, 0))?;
        operation.queue(&rest.launch(stream, scratch))
    }
}

/// Implements [`Operation`](crate::Operation) and [`AnyOperation`](crate::AnyOperation) for a type
/// that has [`ProductKernels`](crate::product::ProductKernels).
#[macro_export]
macro_rules! product_operation {
    ($name:ty) => {
        const _: () = {
            use $crate::{
                Plan,
                private::{Device, Result, Stream, product},
            };

            impl $crate::Operation for $name {
                fn plan(&self, device: &Device) -> Result<Plan> {
                    product::plan(self, device)
                }

                fn workspace_bytes(&self, device: &Device) -> Result<usize> {
                    product::workspace_bytes(self, device)
                }

                unsafe fn launch(&self, stream: &Stream) -> Result<()> {
                    // SAFETY: the caller makes the same promise.
                    unsafe { product::launch(self, stream) }
                }
            }

            impl $crate::private::Planned for $name {
                fn candidates(&self, device: &Device) -> Result<Vec<Plan>> {
                    product::candidates(self, device)
                }

                fn tuning_key(&self) -> Result<(&'static str, String)> {
                    product::tuning_key(self)
                }
            }
        };
    };
}
