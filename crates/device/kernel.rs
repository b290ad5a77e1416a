//! Makes a function a PTX entry on the GPU, and a typed `Kernel` on the host.

/// Declares kernels. On the GPU each is an entry with the function's name. On the host that name is
/// a static [`Kernel`](crate::Kernel), which holds the PTX, and the body for the simulator.
///
/// A parameter is a [`Slice`](crate::Slice), a [`SliceMut`](crate::SliceMut), or any plain
/// (`bytemuck::Pod`) value. A launch with other types does not compile:
///
/// ```compile_fail,E0277
/// # use rowfuse_device::{SliceMut, kernel};
/// # use rowfuse_runtime::*;
/// kernel! {
///     fn fill(out: SliceMut<f32>, value: f32) {
///         out.set(0, value);
///     }
/// }
///
/// # fn launch(stream: Stream, mut floats: Buffer<f32>) -> Result<()> {
/// stream.launch(&fill, Grid::new(1, 1), (&mut floats, 7_u32))
/// # }
/// ```
///
/// A generic kernel has a `kernel!` to itself, and lists a name for each type that it is made for:
///
/// ```
/// # use rowfuse_device::prelude::*;
/// # use rowfuse_runtime::*;
/// kernel! {
///     fn fill<T>(out: SliceMut<T>, value: T) for [fill_f32: f32, fill_u64: u64] {
///         out.set(thread::index_1d(), value);
///     }
/// }
///
/// let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0))?;
/// let mut out = Buffer::zeros(&stream, 2)?;
/// stream.launch(&fill_u64, Grid::new(1, 2), (&mut out, 1 << 40))?;
/// assert_eq!(out.to_vec(&stream)?, [1 << 40; 2]);
/// # Ok::<(), Error>(())
/// ```
#[macro_export]
macro_rules! kernel {
    (
        $(#[$attribute:meta])*
        $visibility:vis fn $family:ident<$generic:ident> $parameters:tt for $instances:tt $body:block
    ) => {
        $crate::kernel!(@types $visibility $family $generic $parameters);
        $crate::kernel!(@each [$(#[$attribute])*] $visibility $family $generic $parameters $instances $body);
    };
    (@types $visibility:vis $family:ident $generic:ident ($($parameter:ident: $type:ty),+ $(,)?)) => {
        #[doc(hidden)]
        #[allow(non_camel_case_types, dead_code)]
        // An alias must use its parameter, which a kernel's parameters need not.
        $visibility type $family<$generic> = <$generic as $crate::Ignored<($($type,)+)>>::Other;
    };
    (
        @each $attributes:tt $visibility:vis $family:ident $generic:ident $parameters:tt
        [$($name:ident: $element:ty),+ $(,)?] $body:block
    ) => {$(
        $crate::kernel!(@one $attributes $visibility $family $generic $parameters $name $element, $body);
    )+};
    (
        @one [$($attribute:tt)*] $visibility:vis $family:ident $generic:ident
        ($($parameter:ident: $type:ty),+ $(,)?) $name:ident $element:ty, $body:block
    ) => {
        #[cfg(target_arch = "nvptx64")]
        const _: () = {
            type $generic = $element;
            $crate::kernel!($($attribute)* fn $name($($parameter: $type),+) $body);
        };

        #[cfg(not(target_arch = "nvptx64"))]
        $($attribute)*
        #[allow(non_upper_case_globals)]
        $visibility static $name: $crate::Kernel<$family<$element>> = {
            type $generic = $element;
            $crate::kernel!(@host $name($($parameter: $type),+) $body)
        };
    };
    (@host $name:ident($($parameter:ident: $type:ty),+) $body:block) => {{
        fn body(&($($parameter,)+): &($($type,)+)) $body
        let module = $crate::module!(stringify!($name), None);
        // SAFETY: the entry has the same name, parameters and body.
        unsafe { $crate::Kernel::new(module, $crate::if_simulated!(body)) }
    }};
    ($(
        $(#[$attribute:meta])*
        $visibility:vis fn $name:ident($($parameter:ident: $type:ty),+ $(,)?) $body:block
    )+) => {$(
        #[cfg(target_arch = "nvptx64")]
        $(#[$attribute])*
        #[unsafe(no_mangle)]
        pub extern "ptx-kernel" fn $name($($parameter: $type),+) $body

        #[cfg(not(target_arch = "nvptx64"))]
        $(#[$attribute])*
        #[allow(non_upper_case_globals)]
        $visibility static $name: $crate::Kernel<($($type,)+)> =
            $crate::kernel!(@host $name($($parameter: $type),+) $body);
    )+};
}

/// The `Module` that the builder has left for an entry. With no builder it has no PTX.
#[doc(hidden)]
#[macro_export]
macro_rules! module {
    ($name:expr, $registers:expr) => {{
        #[allow(unexpected_cfgs)]
        let archive: &&[u8] = cfg_select! {
            rowfuse_ptx => {
                const { &include_bytes!(concat!(env!("OUT_DIR"), "/", $name, ".archive")).as_slice() }
            }
            feature = "ptx-in-host" => {{
                // SAFETY: `embed_ptx!` defines it with this type.
                unsafe extern "Rust" {
                    #[link_name = $crate::archive_symbol!(env!("CARGO_PKG_NAME"))]
                    safe static ARCHIVE: &'static [u8];
                }
                &ARCHIVE
            }}
            _ => { const { &[].as_slice() } }
        };
        $crate::Module {
            name: $name,
            archive,
            registers: $registers,
        }
    }};
}

/// Embeds the PTX that `rowfuse_builder::build_dependency` has made of the package with this name,
/// whose kernels then find it. Both packages have the same version.
#[macro_export]
macro_rules! embed_ptx {
    ($package:literal) => {
        const _: () = {
            #[unsafe(export_name = $crate::archive_symbol!($package))]
            static ARCHIVE: &[u8] =
                include_bytes!(concat!(env!("OUT_DIR"), "/", $package, ".archive"));
        };
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! archive_symbol {
    ($package:expr) => {
        concat!("rowfuse_ptx_", $package, "_", env!("CARGO_PKG_VERSION"))
    };
}

/// The body for the simulator. It is this crate's feature that counts, not the caller's.
#[cfg(feature = "sim")]
#[doc(hidden)]
#[macro_export]
macro_rules! if_simulated {
    ($body:expr) => {
        Some($body as _)
    };
}

/// The body is still checked, but no code is made of it.
#[cfg(not(feature = "sim"))]
#[doc(hidden)]
#[macro_export]
macro_rules! if_simulated {
    ($body:expr) => {
        if false { Some($body as _) } else { None }
    };
}

/// Gives `Other`, whatever the type.
#[doc(hidden)]
pub trait Ignored<Other> {
    type Other;
}

impl<T, Other> Ignored<Other> for T {
    type Other = Other;
}
