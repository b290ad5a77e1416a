//! Races in global memory: for each 16 bytes, who has touched them in this launch.
//!
//! It knows of the slices' accesses, of atomics, and of stores by address. A load by address is left
//! out, since a view reads whole packets and drops the bytes that are its neighbours'.

use crate::fault::{Access, Checked, ThreadName, violation};
use crate::shared::Accessor;
use std::collections::HashMap;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Read,
    Write,
    /// Several threads may store one value by address, as they do to raise a flag.
    WriteOf(u128),
    Update,
}

#[derive(Clone, Copy)]
struct Touch {
    kind: Kind,
    /// A bit for each byte.
    bytes: u16,
    thread: u16,
    block: u64,
    epoch: u32,
    time: u32,
}

#[derive(Default)]
pub struct Touches(HashMap<u64, Vec<Touch>>);

impl Touches {
    /// The access is aligned to its size, which is at most 16.
    pub fn add(&mut self, block: u64, by: Accessor, access: Access, kind: Kind) -> Checked {
        let new = Touch {
            kind,
            bytes: (u16::MAX >> (16 - access.bytes)) << (access.address % 16),
            thread: by.thread,
            block,
            epoch: by.epoch,
            time: by.time,
        };
        let is_over = |old: &Touch| {
            old.block == block && (old.epoch != by.epoch || by.follows(old.thread, old.time))
        };
        let is_alike = |old: &&Touch| (old.kind, old.bytes) == (kind, new.bytes);
        let writes = matches!(kind, Kind::Write | Kind::WriteOf(_));
        let earlier = self.0.entry(access.address / 16).or_default();
        for old in earlier
            .iter()
            .filter(|old| old.bytes & new.bytes != 0 && !is_over(old))
        {
            let deed = match old.kind {
                Kind::Write => "written",
                _ if old.kind == kind => continue,
                Kind::Read => "read",
                Kind::WriteOf(_) => "written",
                Kind::Update => "changed atomically",
            };
            let other = ThreadName {
                block: old.block,
                thread: old.thread.into(),
            };
            violation!(
                Race,
                "{access}, which {other} has {deed} with no barrier between them"
            );
        }
        // What comes after this also comes after those, or else is a race with this.
        earlier.retain(|old| {
            !(old.bytes & !new.bytes == 0 && (writes || old.kind == kind) && is_over(old))
        });
        // Two witnesses are enough, if they are of two blocks where they can be.
        let is_needed = {
            let mut blocks = earlier.iter().filter(is_alike).map(|old| old.block);
            match [blocks.next(), blocks.next(), blocks.next()] {
                [Some(one), Some(other), None] => one == other && one != block,
                [.., third] => third.is_none(),
            }
        };
        if is_needed {
            earlier.push(new);
        }
        Ok(())
    }
}
