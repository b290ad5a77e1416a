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
use std::{cell::RefCell, ops::Range};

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

    /// The operation that makes only these rows of the result. They start at a multiple of 64.
    fn rows(&self, rows: Range<usize>) -> Self;

    /// Fills the kernels' arguments and launches them.
    ///
    /// # Safety
    /// The operands are live and have passed every check, and `launch` was made for them.
    unsafe fn queue(&self, launch: &ProductLaunch) -> Result<()>;
}

/// A product that has been checked and planned, and whose result has elements.
#[non_exhaustive]
pub struct ProductLaunch<'a> {
    pub stream: &'a Stream,
    pub plan: TilePlan,
    pub tiles: Raster,
    /// If K is cut: room for an f32 result of each part, with [`Raster::padded_rows`] rows.
    pub parts: Option<Matrix>,
    grid: Grid,
}

impl ProductLaunch<'_> {
    /// Queues the kernel that multiplies.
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
        let fragments = (self.tiles.padded_rows() / Fragment::ROWS).saturating_mul(across);
        let grid = Grid::new(fragments.div_ceil(WARPS), WARPS * WARP_SIZE)
            .with_dependent(self.grid.dependent);
        // SAFETY: the caller makes the same promise.
        unsafe { crate::launch_entry(self.stream, entries, dtype, &grid, args) }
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
        let rows = usize::from(self.plan.parts) * self.tiles.padded_rows() as usize;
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
        Ok([whole?, rest?])
    }

    /// # Safety
    /// As for [`ProductKernels::queue`], and `scratch` has room for the parts.
    unsafe fn queue(
        &self,
        operation: &impl ProductKernels,
        stream: &Stream,
        scratch: u64,
    ) -> Result<()> {
        if self.product.size[..2].contains(&0) {
            return Ok(());
        }
        let mut parts = self.parts();
        parts.iter_mut().for_each(|parts| parts.address = scratch);
        let Self {
            plan, grid, tiles, ..
        } = *self;
        // SAFETY: the caller makes the same promise.
        unsafe {
            operation.queue(&ProductLaunch {
                stream,
                plan,
                tiles,
                parts,
                grid,
            })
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
        static RECENT: RefCell<[Option<Choice>; 32]> = const { RefCell::new([None; 32]) };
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

pub fn plan(operation: &impl ProductKernels, device: &Device) -> Result<Plan> {
    Placed::of(operation, device).map(|placed| placed.as_plan())
}

pub fn workspace_bytes(operation: &impl ProductKernels, device: &Device) -> Result<usize> {
    match Placed::of(operation, device)? {
        whole if whole.plan.parts == 1 => Ok(0),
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
        check_memory(operation, 0)?;
        // SAFETY: the caller vouches for the memory, and all else has been checked.
        return unsafe { placed.queue(operation, stream, 0) };
    }
    let [whole, rest] = placed.split(stream.device())?;
    let scratch = check_memory(operation, rest.workspace_bytes())?;
    let (edge, end) = (whole.product.size[0], placed.product.size[0]);
    // SAFETY: as above, and each piece has its own rows of the operands.
    unsafe {
        whole.queue(&operation.rows(0..edge), stream, 0)?;
        rest.queue(&operation.rows(edge..end), stream, scratch)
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
