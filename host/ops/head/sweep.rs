//! What every head does: it sorts the tokens that count into slots, and takes those a chunk at a time.

use super::safe::HeadOptions;
use crate::{
    ops::{
        linear::{Extras, HALVES, check_array, in_packets},
        routing::{Routes, either, indices, list, one, warps},
    },
    raw::Linear,
};
use gpu_kernels::head::{
    SPREAD,
    chunk::{Chunk, Lists, MOST_PARTS},
    epilogues::{self, Logits},
};
use rowfuse_ops::{
    LaunchOptions, checks,
    product::{EngineKind, Listing, Matrices, Product, ProductLaunch, Scratch, slice, slice_mut},
};
use rowfuse_rows::{Entries, Precision, Softcap};
use rowfuse_runtime::{Array, DType, Error, Matrix, Result};
use rowfuse_tiles::{Listed, PANEL};

/// That of the epilogues.
pub const ENGINE: EngineKind = EngineKind::Wgmma128x192;
/// The epilogues have only the quick formula for a softcap, whose error grows with the cap.
pub const LARGEST_CAP: f32 = 64.0;
/// Each chunk reads and writes the weight's gradient. With so many rows, its product hides that.
const CHUNK_ROWS: usize = 4096;

pub fn check_quick_cap(name: &'static str, cap: Option<f32>) -> Result<()> {
    checks::value(name, cap.unwrap_or(1.0), 0.0..=LARGEST_CAP, "at most 64")
}

/// The operands that every head has.
#[derive(Clone, Copy)]
pub struct Head {
    pub input: Matrix,
    pub weight: Matrix,
    pub bias: Option<Array>,
    pub targets: Option<Array>,
    /// A token counts unless it has this key. With no keys, each has 0.
    pub keys: (Option<Array>, i64),
    pub softcap: Option<f32>,
    pub temperature: f32,
    pub settings: HeadOptions,
    pub options: LaunchOptions,
    pub bad_target: Option<Array>,
    pub dinput: Option<Matrix>,
    pub dweight: Option<Matrix>,
    pub dbias: Option<Array>,
}

impl Head {
    /// M, N and K.
    pub fn size(&self) -> [usize; 3] {
        [
            self.input.total_rows(),
            self.weight.total_rows(),
            self.input.columns,
        ]
    }

    pub fn has_gradients(&self) -> bool {
        self.dinput.is_some() || self.dweight.is_some() || self.dbias.is_some()
    }

    /// The product that makes a chunk's logits.
    pub fn checked(&self) -> Result<Product> {
        let ([m, n, k], dtype) = (self.size(), self.input.dtype);
        let either = [dtype, DType::F32];
        checks::dtype("input", dtype, &HALVES)?;
        if n == 0 || k == 0 {
            return Err(Error::invalid("weight", "it has no element"));
        }
        in_packets(("input", Some(self.input)), &[dtype], [m, k])?;
        in_packets(("weight", Some(self.weight)), &[dtype], [n, k])?;
        in_packets(("dinput", self.dinput), &either, [m, k])?;
        in_packets(("dweight", self.dweight), &either, [n, k])?;
        check_array("targets", self.targets, &[DType::I64, DType::I32], m)?;
        check_array("bias", self.bias, &[dtype], n)?;
        check_array("dbias", self.dbias, &[DType::F32], n)?;
        check_array("bad_target", self.bad_target, &[DType::I32], 1)?;
        checks::finite("logit_scale", self.settings.logit_scale)?;
        for (name, value) in [
            ("softcap", self.softcap.unwrap_or(1.0)),
            ("temperature", self.temperature),
        ] {
            checks::value(
                name,
                value,
                f32::MIN_POSITIVE..=f32::MAX,
                "finite and positive",
            )?;
        }
        if self.settings.chunk_rows == Some(0) {
            return Err(Error::invalid("chunk_rows", "it must be positive"));
        }
        let mut product = Product::new(self.chunk_rows(), n, k);
        product.listing = Some(Listing::Rows(1));
        Ok(product)
    }

    /// It has one value, or one for each token.
    pub fn check_upstream(&self, upstream: Option<Array>) -> Result<()> {
        let is_shared = upstream.is_some_and(|it| it.len == 1);
        let len = if is_shared { 1 } else { self.size()[0] };
        check_array("upstream", upstream, &[DType::F32], len)
    }

    /// Chunks of one size leave no small last one.
    fn chunk_rows(&self) -> usize {
        let tokens = self.input.total_rows().max(1);
        let even = tokens
            .div_ceil(tokens.div_ceil(CHUNK_ROWS))
            .next_multiple_of(256);
        let rows = self.settings.chunk_rows.unwrap_or(even);
        rows.min(tokens).next_multiple_of(PANEL as usize)
    }
}

/// A head with its workspace. But for the routes and the remainder, that serves one chunk.
pub struct Sweep {
    pub head: Head,
    pub rows: usize,
    routes: Routes,
    pub gathered: Matrix,
    /// With whole packets in a row.
    pub terms: Option<Matrix>,
    parts: Matrix,
    pub columns: Array,
    own: Array,
    pub references: Array,
    pub factors: Array,
    rounded_factors: Matrix,
    /// In the order of [`Lists`].
    pub lists: [Array; 4],
    dinput_parts: Option<Matrix>,
    /// What a 16-bit gradient of the weight lacks between chunks.
    remainder: Option<Matrix>,
}

impl Sweep {
    /// The epilogue leaves so many `values` for each row of a tile.
    pub fn new(head: Head, scratch: &mut Scratch, has_terms: bool, values: usize) -> Self {
        let ([m, n, k], rows, dtype) = (head.size(), head.chunk_rows(), head.input.dtype);
        let is_summed = m > rows && head.dweight.is_some_and(|it| it.dtype != DType::F32);
        // Few rows are cut into more parts, as far as the classes have steps to share out.
        let parts = (CHUNK_ROWS / rows)
            .min(n / 1024)
            .clamp(2, MOST_PARTS as usize);
        let [columns, own, references, factors] =
            [DType::I32, DType::F32, DType::I32, DType::F32].map(|it| scratch.array(it, rows));
        Self {
            head,
            rows,
            routes: Routes::new(scratch, m, None, PANEL),
            gathered: scratch.matrix(dtype, rows, k),
            terms: has_terms.then(|| scratch.matrix(dtype, rows, n.next_multiple_of(8))),
            parts: scratch.matrix(
                DType::F32,
                rows,
                values * n.div_ceil(ENGINE.tile()[1] as usize),
            ),
            columns,
            own,
            references,
            factors,
            rounded_factors: scratch.matrix(dtype, rows, 1),
            lists: [0, 0, MOST_PARTS as usize, 0].map(|more| list(scratch, more)),
            dinput_parts: head
                .dinput
                .map(|_| scratch.matrix(DType::F32, parts * rows, k)),
            remainder: is_summed.then(|| scratch.matrix(dtype, n, k)),
        }
    }

    /// The terms without their padding.
    pub fn logits(&self) -> Option<Matrix> {
        self.terms.map(|mut terms| {
            terms.columns = self.head.weight.total_rows();
            terms
        })
    }

    /// Queues the sort. For each chunk, `visit` then queues what leaves the gradient of its logits in the
    /// terms, and this queues the products that read them.
    ///
    /// # Safety
    /// The head's operands and the workspace are live.
    pub unsafe fn run(
        &self,
        launch: &ProductLaunch,
        mut visit: impl FnMut(&Chunk) -> Result<()>,
    ) -> Result<()> {
        let (head, tokens) = (&self.head, self.head.input.total_rows());
        let of_dinput = self.dinput_parts.zip(self.logits()).map(|(parts, terms)| {
            let mut linear = Linear::new(terms, head.weight, parts);
            linear.transposed_weight = true;
            let pieces = Some((
                Listing::Depth((parts.rows / self.rows) as u32),
                self.lists[2],
            ));
            (
                linear,
                Extras {
                    pieces,
                    ..Extras::default()
                },
            )
        });
        let planned = of_dinput
            .map(|(linear, extras)| launch.another(linear.listed(&extras)?))
            .transpose()?;
        // SAFETY: the caller makes the same promise.
        unsafe {
            let routes = self.routes.sort(launch, head.keys, None)?;
            let mut chunk = self.chunk(routes, planned.as_ref().unwrap_or(launch))?;
            for first in (0..tokens.max(1)).step_by(self.rows) {
                chunk.first = first as u32;
                visit(&chunk)?;
                if let Some((linear, extras)) = &of_dinput {
                    linear.queue_beside(launch, extras)?;
                    launch.beside(&SPREAD, head.input.dtype, warps(self.rows), chunk)?;
                }
                let dbias = head
                    .dbias
                    .map(|it| Matrix::new(it.address, it.dtype, it.len, 1));
                for (gradient, inputs) in
                    [(head.dweight, self.gathered), (dbias, self.rounded_factors)]
                {
                    self.add_to(
                        launch,
                        gradient,
                        inputs,
                        [first == 0, first + self.rows >= tokens],
                    )?;
                }
            }
        }
        Ok(())
    }

    /// Queues a chunk's share of the gradient of the weight or of the bias.
    unsafe fn add_to(
        &self,
        launch: &ProductLaunch,
        gradient: Option<Matrix>,
        inputs: Matrix,
        [is_first, is_last]: [bool; 2],
    ) -> Result<()> {
        let Some((gradient, terms)) = gradient.zip(self.logits()) else {
            return Ok(());
        };
        let mut linear = Linear::new(terms, inputs, gradient);
        (linear.transposed_x, linear.transposed_weight) = (true, true);
        linear.residual = (!is_first).then_some(gradient);
        let remainder = self.remainder.filter(|_| gradient.dtype != DType::F32);
        let extras = Extras {
            pieces: Some((Listing::Depth(1), self.lists[3])),
            remainders: [
                remainder.filter(|_| !is_first),
                remainder.filter(|_| !is_last),
            ],
            ..Extras::default()
        };
        // SAFETY: the caller vouches for the operands. A warp writes only the fragments that it has read.
        unsafe { linear.queue_beside(launch, &extras) }
    }

    /// The first chunk.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    pub unsafe fn chunk(
        &self,
        routes: gpu_kernels::routing::Routes,
        of_dinput: &ProductLaunch,
    ) -> Result<Chunk> {
        let head = &self.head;
        // SAFETY: the caller vouches for the operands.
        unsafe {
            let [logits, again, dinput, dweight] = self.lists.map(|list| slice_mut(list));
            Ok(Chunk {
                first: 0,
                routes,
                targets: indices(head.targets),
                bad_target: slice_mut(head.bad_target),
                input: Matrices::input("input", one(head.input))?,
                gathered: Matrices::output("workspace", one(self.gathered))?,
                logits: Logits {
                    x: Matrices::input("workspace", one(self.gathered))?,
                    weight: Matrices::input("weight", one(head.weight))?,
                    bias: Matrices::input("bias", one(head.bias.map(Matrix::from)))?,
                    scale: head.settings.logit_scale,
                    softcap: Softcap::new(head.softcap, Precision::Bf16),
                    inverse_temperature: 1.0 / head.temperature,
                    columns: slice_mut(self.columns),
                    own: slice_mut(self.own),
                },
                references: slice_mut(self.references),
                terms: Matrices::output("workspace", one(self.terms))?,
                parts: Matrices::input("workspace", one(self.parts))?,
                factors: slice_mut(self.factors),
                rounded_factors: Matrices::output("workspace", one(self.rounded_factors))?,
                lists: Lists {
                    logits,
                    again,
                    dinput,
                    dweight,
                },
                dinput_tiles: of_dinput.tiles,
                clusters: of_dinput.clusters(),
                most_parts: if head.options.batch_invariant {
                    1
                } else {
                    MOST_PARTS
                },
                dinput_parts: Matrices::input("workspace", one(self.dinput_parts))?,
                dinput: either("dinput", head.dinput)?,
            })
        }
    }

    /// Queues a chunk's logits with one of the epilogues. `change` gives that what else it has.
    ///
    /// # Safety
    /// As for [`run`](Self::run), whose chunk this is.
    pub unsafe fn multiply(
        &self,
        launch: &ProductLaunch,
        (entries, chunk): (&Entries<epilogues::Args>, &Chunk),
        change: impl FnOnce(&mut epilogues::Args),
    ) -> Result<()> {
        let matrices = &mut Matrices::new(launch.stream.device());
        // SAFETY: the caller makes the same promise.
        unsafe {
            let mut args = epilogues::Args {
                logits: Logits {
                    x: matrices.factor("workspace", one(self.gathered))?,
                    weight: matrices.factor("weight", one(self.head.weight))?,
                    ..chunk.logits
                },
                is_plain: false,
                references: *chunk.references,
                levels: slice(None),
                tilts: slice(None),
                terms: matrices.result("workspace", one(self.terms))?,
                parts: Matrices::output("workspace", one(self.parts))?,
                peaks: slice_mut(None),
                again: slice_mut(None),
                tiles: Listed {
                    raster: launch.tiles,
                    pieces: *chunk.lists.logits,
                },
            };
            change(&mut args);
            let Logits {
                scale,
                inverse_temperature,
                ..
            } = args.logits;
            args.is_plain = self.head.bias.is_none()
                && args.tilts.is_empty()
                && [scale, inverse_temperature] == [1.0; 2];
            launch.main(entries, DType::Bf16, args, &matrices.maps)
        }
    }
}
