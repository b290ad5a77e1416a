//! The list of operations, and all that is made from it.

/// Each folder of `ops` has `raw` and `safe`, whose public items become the API, `OPERATIONS`, and with
/// the feature `cli` also `spec::KINDS`.
macro_rules! catalog {
    ($($folder:ident,)+) => {
        pub mod raw {
            $(pub use crate::ops::$folder::raw::*;)+
        }

        pub mod safe {
            $(pub use crate::ops::$folder::safe::*;)+
        }

        /// Every operation.
        pub fn operations() -> impl Iterator<Item = &'static crate::Named> {
            [$(crate::ops::$folder::OPERATIONS),+].into_iter().flatten()
        }

        /// What `check` and `bench` know of each.
        #[cfg(feature = "cli")]
        pub fn all_kinds() -> Vec<crate::spec::Kind> {
            [$(crate::ops::$folder::spec::KINDS),+].concat()
        }
    };
}

/// The kinds that work row by row, which take any type, width and plan of rows.
#[cfg(feature = "cli")]
pub fn kinds() -> Vec<crate::spec::Kind> {
    let mut kinds = all_kinds();
    kinds.retain(|kind| kind.is_by_rows());
    kinds
}

/// The kinds that have kernels for a device.
#[cfg(feature = "cli")]
pub fn kinds_on(device: &crate::Device) -> Vec<crate::spec::Kind> {
    let mut kinds = all_kinds();
    kinds.retain(|kind| device.info().has_wgmma() || !kind.needs_hopper());
    kinds
}

/// The PTX of every entry. That of a folder with several operations comes several times.
#[cfg(feature = "cli")]
pub fn library_modules() -> impl Iterator<Item = &'static rowfuse_device::Module> {
    let tables = operations().flat_map(|operation| operation.modules);
    tables.copied().flatten().copied()
}

/// Whether the program has PTX for this architecture. A debug build has only that of its machine's GPU.
#[cfg(feature = "cli")]
pub fn is_built_for(architecture: crate::Architecture) -> bool {
    library_modules().any(|module| architecture.ptx_bytes_of(module) > 0)
}

/// The kind of this name. It panics if there is none.
#[cfg(feature = "cli")]
pub fn kind(name: &str) -> crate::spec::Kind {
    let found = all_kinds().into_iter().find(|kind| kind.name() == name);
    found.expect(name)
}

catalog! {
    norm,
    cross_entropy,
    log_probs,
    divergence,
    glu,
    rope,
    gated_norm,
    modulated_norm,
    rescale,
    linear,
    linear_glu,
    linear_fp8,
    head,
    experts,
}
