//! Moves the bytes of a line of FP8 as they are.

use super::{
    Format, Line, Span,
    run::{Alignment, Run},
    span::Fit,
};
use crate::{Float, Vector, element::E4m3};
use core::array;
use rowfuse_device::{Packet, global};

impl Line {
    /// As [`Self::store_fp8`], and L2 keeps the bytes until a transposition reads them.
    pub fn store_fp8_for_rereading<T: Float>(self, span: Span<T>, values: Vector<T>) {
        if T::LANES != 8 || span.fit != Fit::Aligned || self.format != Format::E4m3 {
            return self.store_fp8(span, values);
        }
        let (run, [low, high, ..]) = (self.run::<E4m3, T>(span, 0), values.pack::<E4m3>(0));
        if run.is_in_row {
            // SAFETY: the span is aligned, and in the row.
            unsafe { global::store_evicting_last(run.address, [low, high]) }
        }
    }

    /// Sixteen bytes of a line that is `columns` long. With `aligned`, its packets are whole and aligned.
    pub(super) fn load_bytes(self, column: u32, columns: u32, aligned: bool) -> Packet {
        let run = self.bytes(column, 16, columns);
        if aligned {
            return if run.is_in_row {
                // SAFETY: the packet is aligned, and in the row.
                unsafe { global::load_evicting_first(run.address) }
            } else {
                [0; 4]
            };
        }
        if !run.is_in_row || (16 <= column && column + 32 <= columns) {
            return Run {
                alignment: Alignment::Straddling,
                ..run
            }
            .load();
        }
        let byte = |word, byte| {
            self.bytes(column + 4 * word as u32 + byte, 1, columns)
                .load()[0]
                << (8 * byte)
        };
        array::from_fn(|word| (0..4).fold(0, |bits, index| bits | byte(word, index)))
    }

    /// The first `len` bytes of a packet, to an aligned address. They are dropped unless all are in the line.
    pub(super) fn store_bytes(self, column: u32, len: usize, columns: u32, packet: Packet) {
        let starts = columns.saturating_sub(len as u32 - 1);
        self.bytes(column, len, starts).store(packet);
    }

    /// `len` bytes, which count as in the line if they start below `limit`.
    fn bytes(self, column: u32, len: usize, limit: u32) -> Run<E4m3> {
        Run {
            len,
            is_in_row: column < limit,
            ..self.at(column.into())
        }
    }
}
