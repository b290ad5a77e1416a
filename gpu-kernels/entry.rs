//! Turns one table into PTX entries on the GPU, and into typed descriptors on the host.
//!
//! A body takes its options at run time. An entry may *pin* some of them: it overwrites those
//! arguments with constants before it calls the body, and the compiler drops the branches that
//! cannot be taken. The host picks an entry only if pinning leaves the arguments as they were,
//! so a pin changes the speed and never the result.

/// The entries of one body.
#[cfg(not(target_arch = "nvptx64"))]
pub struct Kernel<Args: 'static> {
    /// Finds the first entry in the table, and so the most specialised, that takes the arguments.
    pub select: fn(crate::element::Precision, &Args) -> Option<&'static Entry<Args>>,
}

#[cfg(not(target_arch = "nvptx64"))]
pub struct Entry<Args> {
    /// The name in the PTX, and so in a profiler.
    pub name: &'static str,
    /// Where the host notes which of its modules has that name, so that it searches only once.
    pub module: std::sync::OnceLock<usize>,
    /// The most that a thread uses.
    pub registers: u32,
    #[cfg(feature = "sim")]
    pub body: fn(&Args),
    /// Only these arguments may be passed to it.
    pub args: core::marker::PhantomData<fn(&Args)>,
}

/// The threads of a launch, and what they are given.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grid {
    pub blocks: u32,
    /// Threads along x and y. Their product is a multiple of 32, and at most 1024.
    pub block: [u32; 2],
    /// Blocks in a cluster. It divides `blocks`.
    pub cluster: u32,
    pub shared_bytes: u32,
    /// Lets the kernel start before the one ahead of it has ended. The body must then call
    /// `grid::wait_for_producers` before it touches device memory.
    pub dependent: bool,
}

impl Grid {
    /// An ordinary launch with no shared memory.
    pub fn new(blocks: u32, block: [u32; 2]) -> Self {
        Self {
            blocks,
            block,
            cluster: 1,
            shared_bytes: 0,
            dependent: false,
        }
    }
}

/// Declares kernels. Each line in the braces makes one entry for each element type that it lists,
/// named `<name>_<type>`. The body sees that type as `T`. A thread may use 64 registers, which
/// lets a multiprocessor run 1024 threads, unless the line allows more.
///
/// ```text
/// entries! {
///     pub static SOFTMAX: Args = softmax::<T> => {
///         softmax_aligned: [F16, Bf16] = |args| args.aligned();
///         softmax: [F32, F16, Bf16] registers 128 = |args| args;
///     }
/// }
/// ```
macro_rules! entries {
    ($(
        $(#[$attribute:meta])*
        pub static $kernel:ident: $args:ty = $body:expr => {
            $($name:ident: [$($element:ident),+] $(registers $registers:literal)? = $pin:expr;)+
        }
    )+) => {$(
        #[cfg(target_arch = "nvptx64")]
        const _: () = {$({
            const REGISTERS: u32 = [$($registers,)? 64][0];
        $({
            #[unsafe(export_name = entries!(@name $name $element))]
            extern "ptx-kernel" fn entry(args: $args) {
                #[allow(dead_code)]
                type T = $crate::element::$element;
                let pin: fn($args) -> $args = $pin;
                $crate::device::limit_registers::<REGISTERS>();
                $body(&pin(args));
            }
        })+})+};

        #[cfg(not(target_arch = "nvptx64"))]
        $(#[$attribute])*
        pub static $kernel: $crate::entry::Kernel<$args> = $crate::entry::Kernel {
            // One function for the whole table, so that a test that lines share is made once.
            select: |precision, args| {
                use $crate::element::Precision;
                $({
                    const REGISTERS: u32 = [$($registers,)? 64][0];
                    const PIN: fn($args) -> $args = $pin;
                    #[inline]
                    fn fits(args: &$args) -> bool {
                        PIN(*args) == *args
                    }
                    let entry = match precision {
                        $(Precision::$element => {
                            #[allow(dead_code)]
                            type T = $crate::element::$element;
                            #[cfg(not(feature = "sim"))]
                            const _: fn(&$args) = $body;
                            static ENTRY: $crate::entry::Entry<$args> = $crate::entry::Entry {
                                name: entries!(@name $name $element),
                                module: std::sync::OnceLock::new(),
                                registers: REGISTERS,
                                #[cfg(feature = "sim")]
                                // Hidden from the optimiser, which would compile the body again for each entry.
                                body: |args| core::hint::black_box::<fn(&$args)>($body)(&PIN(*args)),
                                args: core::marker::PhantomData,
                            };
                            Some(&ENTRY)
                        })+
                        #[allow(unreachable_patterns)]
                        _ => None,
                    };
                    if entry.is_some() && fits(args) {
                        return entry;
                    }
                })+
                None
            },
        };
    )+};
    (@name $name:ident F32) => { concat!(stringify!($name), "_f32") };
    (@name $name:ident F16) => { concat!(stringify!($name), "_f16") };
    (@name $name:ident Bf16) => { concat!(stringify!($name), "_bf16") };
}

pub(crate) use entries;
