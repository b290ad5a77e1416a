//! Matrices by rows, in accesses of 16 bytes.

use crate::{Input, Output, Placed};
use rowfuse_device::{Packet, global, hint, warp::lane_id};
use rowfuse_rows::{Float, Vector};

/// A lane's part of a fragment in 16 bits, laid out as memory wants it. Eight lanes share a row.
#[derive(Clone, Copy)]
pub struct Packets {
    /// Eight neighbouring values of each of four rows, which are [`APART`](Self::APART).
    pub packets: [Packet; 4],
    /// The row and the column at which the first starts.
    pub place: [u32; 2],
}

impl Packets {
    /// The rows from one packet to the next.
    pub const APART: u32 = 4;

    /// This lane's place in the fragment at `place`.
    #[inline(always)]
    pub fn place_in([row, column]: [u32; 2]) -> [u32; 2] {
        let lane = hint::unhoisted(lane_id());
        [row + lane / 8, column + lane % 8 * 8]
    }
}

impl Placed {
    /// The address of the packet that holds `place`, and the rows that the matrix has from there on.
    #[inline(always)]
    fn packets_from<T: Float>(&self, [row, column]: [u32; 2]) -> (u64, u32) {
        assert!(
            self.alignment == 16,
            "a matrix's rows do not start and end on multiples of 16 bytes"
        );
        let address = self.unchecked_address::<T>([row, column & !(T::LANES as u32 - 1)]);
        let rows = if column < self.columns { self.rows } else { 0 };
        (address, rows.saturating_sub(row))
    }

    /// Each of a lane's packets: its address, and whether the matrix has it.
    #[inline(always)]
    fn each_packet<T: Float>(&self, place: [u32; 2]) -> [(u64, bool); 4] {
        let (first, rows) = self.packets_from::<T>(place);
        let (first, rows) = (hint::settled(first), hint::unhoisted(rows));
        [0, 1, 2, 3]
            .map(|index| index * Packets::APART)
            .map(|down| {
                (
                    first.wrapping_add_signed(self.stride_bytes.wrapping_mul(down.into())),
                    down < rows,
                )
            })
    }
}

/// These panic unless the matrix [is aligned](Input::is_aligned), which on a GPU is a trap.
impl<T: Float> Input<T> {
    /// The packet that holds `place`, or zeros beyond the edges.
    #[inline(always)]
    pub fn packet(&self, place: [u32; 2]) -> Packet {
        let (address, rows) = self.0.packets_from::<T>(place);
        // SAFETY: a packet that is read is in bounds and aligned.
        unsafe { global::load_if(rows > 0, address) }
    }

    /// Its values.
    #[inline(always)]
    pub fn vector(&self, place: [u32; 2]) -> Vector<T> {
        Vector::unpack(self.packet(place))
    }

    /// A lane's packets from its own `place` on, of a matrix of 16-bit values.
    #[inline(always)]
    pub fn packets(&self, place: [u32; 2]) -> Packets {
        // SAFETY: as above.
        let load = |(address, is_inside)| unsafe { global::load_if(is_inside, address) };
        let packets = self.0.each_packet::<T>(place).map(load);
        Packets { packets, place }
    }
}

/// These panic as those of an [`Input`] do.
impl<T: Float> Output<T> {
    /// Writes the packet that holds `place`, unless that is beyond the edges.
    #[inline(always)]
    pub fn set_packet(&self, place: [u32; 2], packet: Packet) {
        let (address, rows) = self.0.packets_from::<T>(place);
        // SAFETY: a packet that is written is in bounds and aligned.
        unsafe { global::store_if(rows > 0, address, packet) }
    }

    /// The same for a lane's four.
    #[inline(always)]
    pub fn set_packets(&self, Packets { packets, place }: Packets) {
        for (&(address, is_inside), &packet) in self.0.each_packet::<T>(place).iter().zip(&packets)
        {
            // SAFETY: as above.
            unsafe { global::store_if(is_inside, address, packet) }
        }
    }

    /// The same for values, which it rounds. Eight of them are two packets of f32.
    #[inline(always)]
    pub fn set_vector<V: Float>(&self, [row, column]: [u32; 2], values: Vector<V>) {
        const { assert!(V::LANES >= T::LANES) }
        for index in 0..V::LANES / T::LANES {
            let place = [row, column + (index * T::LANES) as u32];
            self.set_packet(place, values.pack::<T>(index));
        }
    }
}
