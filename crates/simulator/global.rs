//! Device memory: allocations with exact bounds, and one bit a byte for "has been written".

use crate::Simulator;
use crate::block::Change;
use crate::fault::{Access, Checked, violation};
use rowfuse_device::Packet;
use std::{collections::HashMap, ops::Range, ptr};

const ALIGNMENT: usize = 256;
/// What unwritten memory holds: NaN in every float format.
const POISON: u8 = 0xFF;

/// Allocation `i` sits in the middle of the `i + 1`th window of 2^32 addresses, which is never used
/// again. So an address names its allocation without a search, even one that misses it or outlives
/// it, and an address that was cut to 32 bits names none.
const WINDOW_BITS: u32 = 32;
/// An odd multiple of the alignment, so that nothing can rely on more.
const START_IN_WINDOW: u64 = (1 << 31) + ALIGNMENT as u64;

#[derive(Default)]
pub struct Memory {
    used_bytes: usize,
    windows: Vec<Option<Box<Allocation>>>,
    /// Present if addresses are the process's own. It holds what `allocate` has handed out.
    host: Option<HashMap<u64, Vec<u8>>>,
}

struct Allocation {
    bytes: Vec<u8>,
    /// A bit for each byte. An aligned access of up to 16 bytes falls within one element.
    written: Vec<u16>,
}

impl Memory {
    /// # Safety
    /// See [`Simulator::on_host_memory`].
    pub unsafe fn of_host() -> Self {
        Self {
            host: Some(HashMap::new()),
            ..Self::default()
        }
    }

    pub fn free_bytes(&self) -> usize {
        Simulator::MEMORY_BYTES - self.used_bytes
    }

    pub fn allocate(&mut self, bytes: usize) -> Option<u64> {
        if bytes > self.free_bytes() {
            return None;
        }
        self.used_bytes += bytes;
        if let Some(host) = &mut self.host {
            let mut padded = vec![POISON; bytes + ALIGNMENT];
            let start = padded.as_mut_ptr().expose_provenance();
            let address = start.next_multiple_of(ALIGNMENT) as u64;
            host.insert(address, padded);
            return Some(address);
        }
        self.windows.push(Some(Box::new(Allocation {
            bytes: vec![POISON; bytes],
            written: vec![0; bytes.div_ceil(16)],
        })));
        Some((self.windows.len() as u64) << WINDOW_BITS | START_IN_WINDOW)
    }

    pub fn free(&mut self, address: u64) {
        let freed = match (&mut self.host, split(address)) {
            (Some(host), _) => host.remove(&address).map(|padded| padded.len() - ALIGNMENT),
            (None, (window, 0)) => (self.windows.get_mut(window))
                .and_then(Option::take)
                .map(|allocation| allocation.bytes.len()),
            (None, _) => None,
        };
        self.used_bytes -= freed.unwrap_or(0);
    }

    /// A copy from the host, of any size and alignment.
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Checked {
        if bytes.is_empty() {
            return Ok(());
        }
        self.put(Access::global("writes", address, bytes.len()), bytes)
    }

    /// A copy to the host, of any size and alignment.
    pub fn read(&mut self, address: u64, bytes: &mut [u8]) -> Checked {
        if !bytes.is_empty() {
            self.get(Access::global("reads", address, bytes.len()), bytes)?;
        }
        Ok(())
    }

    #[inline]
    pub fn load(&mut self, address: u64, bytes: &mut [u8]) -> Checked {
        let access = Access::global("reads", address, bytes.len()).aligned_to(bytes.len())?;
        if self.get(access, bytes)? != 0 {
            violation!(Uninitialised, "{access}, which nothing has written");
        }
        Ok(())
    }

    #[inline]
    pub fn store(&mut self, address: u64, bytes: &[u8]) -> Checked {
        let access = Access::global("writes", address, bytes.len()).aligned_to(bytes.len())?;
        self.put(access, bytes)
    }

    pub fn update(&mut self, address: u64, bytes: usize, change: Change) -> Checked<u64> {
        let mut old = [0; 8];
        self.load(address, &mut old[..bytes])?;
        let old = u64::from_le_bytes(old);
        self.store(address, &change(old).to_le_bytes()[..bytes])?;
        Ok(old)
    }

    /// Whether this is the simulator's own memory, and not the process's.
    pub fn is_checked(&self) -> bool {
        self.host.is_none()
    }

    /// What an asynchronous copy of 4 or 16 bytes delivers.
    ///
    /// A word may be copied for one of its halves, when the other is unwritten padding. That half
    /// arrives as poison.
    #[inline]
    pub fn load_for_copy(&mut self, address: u64, bytes: usize) -> Checked<Packet> {
        let access = Access::global("copies", address, bytes).aligned_to(bytes)?;
        let mut packet = [[0; 4]; 4];
        let unwritten = self.get(access, &mut packet.as_flattened_mut()[..bytes])?;
        match (bytes, unwritten & u16::MAX >> (16 - bytes)) {
            (_, 0) | (4, 0b0011 | 0b1100) => Ok(packet.map(u32::from_le_bytes)),
            _ => violation!(Uninitialised, "{access}, which nothing has written"),
        }
    }

    /// Fills `bytes`, and returns a bit for each unwritten one, up to the next multiple of 16.
    #[inline]
    fn get(&mut self, access: Access, bytes: &mut [u8]) -> Checked<u16> {
        if self.host.is_some() {
            let source = ptr::with_exposed_provenance(access.address as usize);
            // SAFETY: the caller of `of_host` vouches for every address.
            unsafe { ptr::copy(source, bytes.as_mut_ptr(), bytes.len()) };
            return Ok(0);
        }
        let (allocation, range) = self.locate(access)?;
        bytes.copy_from_slice(&allocation.bytes[range.clone()]);
        let unwritten = !allocation.written[range.start / 16] & first_bits(&range);
        Ok(unwritten >> (range.start % 16))
    }

    #[inline]
    fn put(&mut self, access: Access, bytes: &[u8]) -> Checked {
        if self.host.is_some() {
            let target = ptr::with_exposed_provenance_mut(access.address as usize);
            // SAFETY: the caller of `of_host` vouches for every address.
            unsafe { ptr::copy(bytes.as_ptr(), target, bytes.len()) };
            return Ok(());
        }
        let (allocation, mut range) = self.locate(access)?;
        allocation.bytes[range.clone()].copy_from_slice(bytes);
        while range.start < range.end {
            allocation.written[range.start / 16] |= first_bits(&range);
            range.start = (range.start + 1).next_multiple_of(16);
        }
        Ok(())
    }

    #[inline]
    fn locate(&mut self, access: Access) -> Checked<(&mut Allocation, Range<usize>)> {
        let (window, offset) = split(access.address);
        let allocation = match self.windows.get_mut(window) {
            Some(Some(allocation)) => allocation,
            Some(None) => violation!(OutOfBounds, "{access}, in a freed allocation"),
            None => violation!(OutOfBounds, "{access}, in no allocation"),
        };
        let size = allocation.bytes.len();
        if offset < 0 || offset as usize + access.bytes > size {
            violation!(
                OutOfBounds,
                "{access}, at offset {offset} of an allocation of {size} bytes"
            );
        }
        Ok((allocation, offset as usize..offset as usize + access.bytes))
    }
}

/// The index of an address's allocation, and its offset from that allocation's start.
fn split(address: u64) -> (usize, i64) {
    let window = ((address >> WINDOW_BITS) as usize).wrapping_sub(1);
    (window, i64::from(address as u32) - START_IN_WINDOW as i64)
}

/// The bits of `range` in the element of `written` where it starts.
fn first_bits(range: &Range<usize>) -> u16 {
    (((1u32 << range.len().min(16)) - 1) << (range.start % 16)) as u16
}
