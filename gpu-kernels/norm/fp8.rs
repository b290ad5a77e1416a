//! The forward's output stage, which scales and measures y on its way to FP8.

use rowfuse_device::{Packet, thread};
use rowfuse_rows::{
    Float, Format, Row, Rows, Scalars, Source, Span, Spans, Team, Vector,
    element::{E4m3, E5m2},
    reduce::{Combine, MaxMagnitude},
};

/// The least dynamic scale. It keeps a row of zeros from dividing by 0.
const SMALLEST_SCALE_INV: f32 = 1e-20;

/// All absent unless y is FP8.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub scale: Scalars,
    pub scale_inv: Scalars,
    pub row_scale_inv: Scalars,
    pub amax: Scalars,
}

/// Stores y in any format. For those that are not FP8, it does nothing else.
pub struct Output {
    y: Rows,
    args: Args,
    scale: f32,
    amax: MaxMagnitude,
}

impl Output {
    pub fn new(y: Rows, args: Args) -> Self {
        let mut output = Self {
            y,
            args,
            scale: 1.0,
            amax: MaxMagnitude::IDENTITY,
        };
        if output.largest_value().is_some() {
            output.scale = args.scale.get_single().unwrap_or(1.0);
        }
        output
    }

    /// With dynamic scales, passes over the row to find the one that makes it just fit.
    pub fn begin_row<T: Float>(
        &mut self,
        team: &Team,
        row: Row,
        spans: Spans<T>,
        y: impl Fn(Span<T>) -> Vector<T>,
    ) {
        if let Some(largest) = self.largest_value()
            && self.args.row_scale_inv.is_present()
        {
            let MaxMagnitude(amax) = team.reduce(spans, |span| magnitude(span, y(span)));
            let scale_inv = (amax / largest).max(SMALLEST_SCALE_INV);
            self.scale = 1.0 / scale_inv;
            if team.is_leader() {
                self.args.row_scale_inv.set(row, scale_inv);
            }
        }
    }

    pub fn store<T: Float>(&mut self, row: Row, span: Span<T>, y: Vector<T>) {
        if self.largest_value().is_some() {
            self.amax = self.amax.combine(magnitude(span, y));
            self.y.line(row).store_fp8(span, y * self.scale);
        } else {
            self.y.line(row).store(span, y);
        }
    }

    /// What [`Self::store`] writes for an FP8 y.
    pub fn bytes<T: Float>(&self, y: Vector<T>) -> Packet {
        self.y.format().fp8_bytes(y * self.scale)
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

fn magnitude<T: Float>(span: Span<T>, y: Vector<T>) -> MaxMagnitude {
    MaxMagnitude(span.masked(y, 0.0).map(f32::abs).max())
}
