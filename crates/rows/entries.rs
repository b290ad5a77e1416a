//! Turns one table into PTX entries on the GPU, and into typed descriptors on the host.

#[cfg(not(target_arch = "nvptx64"))]
use crate::{Precision, RowForm, Specialiser};

/// The entries of one body. [`entries!`](crate::entries) makes them.
#[cfg(not(target_arch = "nvptx64"))]
pub struct Entries<Args: 'static> {
    #[doc(hidden)]
    pub select: fn(Precision, &Args) -> Option<&'static Entry<Args>>,
    /// The PTX of each.
    pub modules: &'static [&'static rowfuse_device::Module],
}

#[cfg(not(target_arch = "nvptx64"))]
impl<Args> Entries<Args> {
    /// The first entry in the table, and so the most specialised, that takes these arguments.
    pub fn select(&self, precision: Precision, args: &Args) -> Option<&'static Entry<Args>> {
        (self.select)(precision, args)
    }
}

/// One of them.
#[cfg(not(target_arch = "nvptx64"))]
pub struct Entry<Args> {
    /// Only arguments that it was selected for may be passed to it.
    pub kernel: rowfuse_device::Kernel<(Args,)>,
    #[doc(hidden)]
    pub specialise: fn(&mut Args, &mut Specialiser),
}

#[cfg(not(target_arch = "nvptx64"))]
impl<Args: Copy> Entry<Args> {
    /// What it takes for granted of its rows, if it works on rows.
    pub fn row_form(&self, mut args: Args) -> Option<RowForm> {
        let mut entry = Specialiser::comparing(Precision::F32);
        (self.specialise)(&mut args, &mut entry);
        entry.rows
    }
}

/// Declares the entries of bodies that take one struct. Each line in the braces makes an entry for
/// each element type that it lists, named `<name>_<type>`. The body sees that type as `T`.
///
/// A line may name a [`Form`](crate::Form), which says what its entries take for granted. A thread may
/// use 64 registers, which lets a multiprocessor run 1024 threads, unless the line gives other
/// numbers for sm_80 and sm_90. `MODULES` lists the PTX of all the tables.
///
/// ```
/// use rowfuse_rows::{Float, Form, Precision, Specialiser, entries};
///
/// #[derive(Clone, Copy)]
/// #[repr(C)]
/// pub struct Args {
///     rounds: u32,
/// }
///
/// fn body<T: Float>(args: &Args) {}
///
/// struct Rounds(u32);
///
/// impl Form<Args> for Rounds {
///     fn apply(self, args: &mut Args, entry: &mut Specialiser) {
///         entry.fix(&mut args.rounds, self.0);
///     }
/// }
///
/// entries! {
///     pub static WORK: Args = body::<T> => {
///         work_twice: [Bf16] = Rounds(2);
///         work: [F32, Bf16] registers [128, 96];
///     }
/// }
///
/// fn main() {
///     let entry = |rounds| WORK.select(Precision::Bf16, &Args { rounds }).unwrap();
///     let names = [2, 3].map(|rounds| entry(rounds).kernel.module().name);
///     assert_eq!(names, ["work_twice_bf16", "work_bf16"]);
/// }
/// ```
#[macro_export]
macro_rules! entries {
    ($(
        $(#[$attribute:meta])*
        pub static $table:ident: $args:ty = $body:expr => {$(
            $name:ident: [$($element:ident),+] $(registers $registers:tt)? $(= $form:expr)?;
        )+}
    )+) => {
        $(
            // A module for each table, which the compiler builds and caches apart from the others.
            #[allow(non_snake_case, unused_imports)]
            mod $table {
                use super::*;
                $($crate::entries!(
                    @line $name, $args, $body, [$($element)+], [$($registers,)? [64, 64]], $($form)?
                );)+
            }

            #[cfg(not(target_arch = "nvptx64"))]
            $(#[$attribute])*
            pub static $table: $crate::Entries<$args> = $crate::Entries {
                // One function for the whole table, so that a test that lines share is made once.
                select: |precision, args| {
                    $(if let Some(entry) = $table::$name::select(precision, args) {
                        return Some(entry);
                    })+
                    None
                },
                modules: &[$($($table::$name::$element.kernel.module()),+),+],
            };
        )+

        /// The PTX of each table here.
        #[cfg(not(target_arch = "nvptx64"))]
        #[allow(dead_code)]
        pub static MODULES: &[&[&$crate::device::Module]] = &[$($table.modules),+];
    };

    (@line $name:ident, $args:ty, $body:expr, [$($element:ident)+], $registers:expr, $($form:expr)?) => {
        #[inline(always)]
        #[allow(unused_variables)]
        fn $name(args: &mut $args, entry: &mut $crate::Specialiser) {
            $($crate::Form::apply($form, args, entry);)?
        }

        #[cfg(target_arch = "nvptx64")]
        const _: () = {$({
            #[unsafe(export_name = $crate::entries!(@name $name $element))]
            extern "ptx-kernel" fn entry(args: $args) {
                #[allow(dead_code)]
                type T = $crate::element::$element;
                $crate::device::hint::limit_registers::<{ $registers[0][$crate::device::hint::TARGET] }>();
                $body(&$crate::entries!(@specialised $name $element args));
            }
        })+};

        #[cfg(not(target_arch = "nvptx64"))]
        #[allow(non_upper_case_globals)]
        pub(super) mod $name {
            use super::*;

            $(pub static $element: $crate::Entry<$args> = {
                #[allow(dead_code)]
                type T = $crate::element::$element;
                fn simulated(&(args,): &($args,)) {
                    // Hidden from the optimiser, which would compile the body again for each entry.
                    let body = core::hint::black_box::<fn(&$args)>($body);
                    body(&$crate::entries!(@specialised $name $element args));
                }
                let module = $crate::device::module!(
                    $crate::entries!(@name $name $element), Some($registers[0])
                );
                let body = $crate::device::if_simulated!(simulated);
                $crate::Entry {
                    // SAFETY: the entry above has the same name, arguments and body.
                    kernel: unsafe { $crate::device::Kernel::new(module, body) },
                    specialise: super::$name,
                }
            };)+

            #[inline(always)]
            pub fn select(
                precision: $crate::Precision,
                args: &$args,
            ) -> Option<&'static $crate::Entry<$args>> {
                let found = match precision {
                    $($crate::Precision::$element => &$element,)+
                    #[allow(unreachable_patterns)]
                    _ => return None,
                };
                let mut entry = $crate::Specialiser::comparing(precision);
                super::$name(&mut { *args }, &mut entry);
                entry.fits().then_some(found)
            }
        }
    };

    (@specialised $name:ident $element:ident $args:ident) => {{
        // SAFETY: an entry is launched only with arguments that it was selected for.
        let mut entry = unsafe { $crate::Specialiser::overwriting($crate::Precision::$element) };
        let mut args = $args;
        $name(&mut args, &mut entry);
        args
    }};

    (@name $name:ident F32) => { concat!(stringify!($name), "_f32") };
    (@name $name:ident F16) => { concat!(stringify!($name), "_f16") };
    (@name $name:ident Bf16) => { concat!(stringify!($name), "_bf16") };
}
