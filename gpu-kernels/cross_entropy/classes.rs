//! Which classes the columns of the logits are.

/// Column 0 is class `first` of `count`. Unless the logits are a shard, those are 0 and their width.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Classes {
    pub first: u32,
    pub count: u32,
}

impl Classes {
    /// `None` if there is no such class. The column of another shard's class is one that no row has.
    pub fn column_of(self, class: i64) -> Option<u32> {
        ((class as u64) < self.count.into()).then_some((class as u32).wrapping_sub(self.first))
    }
}
