//! A forward's output stage, which scales and measures y on its way to FP8.

use rowfuse_device::{Packet, math, thread};
use rowfuse_rows::{
    BlockScales, Float, Form, Format, Row, Rows, Scalars, Source, Span, Spans, Specialiser, Team,
    Vector,
    element::{E4m3, E5m2},
    reduce::{Combine, MaxMagnitude},
};

/// The least dynamic scale. It keeps a row of zeros from dividing by 0.
const SMALLEST_SCALE_INV: f32 = 1e-20;
const LARGEST_PRODUCT: f32 = 1e38;
/// A block is scaled as if its largest magnitude were at least this, as DeepGEMM has it.
const SMALLEST_BLOCK_AMAX: f32 = 1e-4;
/// The bits of an f32 that are 0 in a power of two.
const FRACTION: u32 = (1 << 23) - 1;

/// All absent unless y is FP8.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub scale: Scalars,
    pub scale_inv: Scalars,
    pub row_scale_inv: Scalars,
    pub amax: Scalars,
    pub block_scale_inv: BlockScales,
    pub power_of_two: bool,
}

/// What an entry takes for granted of the scales.
#[derive(Clone, Copy, PartialEq)]
pub enum Scaling {
    Any,
    NotByBlock,
    Single,
    /// With no `amax`, as are the next.
    ByRow,
    ByBlock,
    ByBlockOrNot,
}

impl Form<Args> for Scaling {
    #[inline(always)]
    fn apply(self, args: &mut Args, entry: &mut Specialiser) {
        if matches!(self, Self::Single | Self::ByBlock | Self::ByBlockOrNot) {
            entry.fix(&mut args.row_scale_inv, Scalars::ABSENT);
        }
        if matches!(self, Self::ByRow | Self::ByBlock | Self::ByBlockOrNot) {
            entry.fix(&mut args.scale, Scalars::ABSENT);
            entry.fix(&mut args.scale_inv, Scalars::ABSENT);
            entry.fix(&mut args.amax, Scalars::ABSENT);
        }
        match self {
            Self::Any | Self::ByBlockOrNot => {}
            Self::ByBlock => entry.has_block_scales(&mut args.block_scale_inv),
            _ => entry.fix(&mut args.block_scale_inv, BlockScales::ABSENT),
        }
    }
}

/// Stores y in any format. For those that are not FP8, it does nothing else.
pub struct Output {
    y: Rows,
    args: Args,
    scale: f32,
    amax: MaxMagnitude,
    /// What an FP8 y has yet to be multiplied by. It is not negative.
    pub factor: f32,
    /// Whether a transposition follows, for which L2 should keep y.
    pub is_read_again: bool,
}

impl Output {
    pub fn new(y: Rows, args: Args) -> Self {
        let mut output = Self {
            y,
            args,
            scale: 1.0,
            amax: MaxMagnitude::IDENTITY,
            factor: 1.0,
            is_read_again: false,
        };
        if output.largest_value().is_some() {
            output.scale = args.scale.get_single().unwrap_or(1.0);
        }
        output
    }

    /// With dynamic scales, passes over the row to find the one that makes it just fit.
    pub fn begin_row<T: Float, V: Copy>(
        &mut self,
        team: &Team,
        row: Row,
        spans: Spans<T>,
        load: impl Fn(Span<T>) -> V,
        y: impl Fn(Span<T>, V) -> Vector<T>,
    ) {
        if let Some(largest) = self.largest_value()
            && self.args.row_scale_inv.is_present()
        {
            let include = |own: f32, span: Span<T>, loaded| {
                own.max(span.max_of(y(span, loaded).map(f32::abs)))
            };
            let MaxMagnitude(amax) =
                team.combine(MaxMagnitude(spans.fold_with(load, 0.0, include)));
            let scale_inv = (amax * self.factor / largest).max(SMALLEST_SCALE_INV);
            // With a tiny eps, the product of the two could overflow in a row of zeros.
            self.scale = (1.0 / scale_inv).min(LARGEST_PRODUCT * math::reciprocal(self.factor));
            if team.is_leader() {
                self.args.row_scale_inv.set(row, scale_inv);
            }
        }
    }

    /// The whole warp calls this, for spans of one step.
    #[inline(always)]
    pub fn store<T: Float>(&mut self, row: Row, span: Span<T>, y: Vector<T>) {
        let Some(largest) = self.largest_value() else {
            return self.y.line(row).store(span, y);
        };
        let own = MaxMagnitude((span.max_of(y.map(f32::abs)) * self.factor).max(0.0));
        let mut scale = self.scale;
        self.amax = self.amax.combine(own);
        if self.args.block_scale_inv.is_present() {
            let MaxMagnitude(amax) = span.over_group::<{ BlockScales::COLUMNS }, _>(own);
            // The product is exact where the quotient is a power of two.
            let mut scale_inv = amax.max(SMALLEST_BLOCK_AMAX) * (1.0 / largest);
            if self.args.power_of_two {
                scale_inv = f32::from_bits((scale_inv.to_bits() + FRACTION) & !FRACTION);
            }
            self.args.block_scale_inv.set(row, span, scale_inv);
            scale = math::reciprocal(scale_inv);
        }
        let scaled = y * (scale * self.factor);
        match self.is_read_again {
            true => self.y.line(row).store_fp8_for_rereading(span, scaled),
            false => self.y.line(row).store_fp8(span, scaled),
        }
    }

    /// What [`Self::store`] writes for an FP8 y.
    pub fn bytes<T: Float>(&self, y: Vector<T>) -> Packet {
        self.y.format().fp8_bytes(y * (self.scale * self.factor))
    }

    pub fn finish(self, team: &Team) {
        if self.largest_value().is_none() {
            return;
        }
        let is_first_thread = thread::thread_idx_x() == 0 && thread::thread_idx_y() == 0;
        if self.args.amax.is_present() {
            // Atomics on one address queue up, so a block makes only one.
            let MaxMagnitude(amax) = team.combine_over_block(self.amax);
            if is_first_thread && amax > 0.0 {
                self.args.amax.raise_bits(amax.to_bits());
            }
        }
        if is_first_thread && thread::block_idx_x() == 0 {
            self.args.scale_inv.set_single(1.0 / self.scale);
        }
    }

    fn largest_value(&self) -> Option<f32> {
        match self.y.format() {
            Format::E4m3 => Some(E4m3::MAX),
            Format::E5m2 => Some(E5m2::MAX),
            _ => None,
        }
    }
}
