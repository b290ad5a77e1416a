//! The PTX that the build embeds: one module for each entry and architecture.

use crate::Architecture;
use gpu_kernels::entry::Entry;

pub struct Ptx {
    pub entry: &'static str,
    pub text: &'static str,
}

include!(concat!(env!("OUT_DIR"), "/modules.rs"));

/// A digest of all the PTX. It changes whenever a kernel does.
pub const KERNEL_BUILD: &str = env!("ROWFUSE_KERNEL_BUILD");

/// The modules, sorted by name. Both architectures have the same entries.
pub fn modules(architecture: Architecture) -> &'static [Ptx] {
    match architecture {
        Architecture::Sm80 => SM_80,
        Architecture::Sm90 => SM_90,
    }
}

/// The place of an entry in [`modules`].
pub fn index_of<Args>(entry: &Entry<Args>) -> usize {
    *entry.module.get_or_init(|| {
        let found = SM_90.binary_search_by(|module| module.entry.cmp(entry.name));
        found.expect("one table makes the descriptors and the PTX")
    })
}
