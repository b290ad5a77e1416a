//! Printing from a kernel.

use core::marker::PhantomData;

/// Prints a line from a kernel. Each `{}` takes a number or a `bool`, of which there may be eight.
///
/// A GPU keeps the lines in a buffer of limited size, which the driver prints when a stream is
/// synchronised. It gives a float nine digits.
///
/// ```
/// use rowfuse_device::{Slice, kernel, print_line, thread};
/// # use rowfuse_runtime::*;
///
/// kernel! {
///     fn show(x: Slice<f32>) {
///         print_line!("thread {} has {}", thread::index_1d(), x.get(thread::index_1d()));
///     }
/// }
///
/// let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0))?;
/// stream.launch(&show, Grid::new(1, 2), (&Buffer::from_slice(&stream, &[0.5, 2.0])?,))?;
/// # Ok::<(), Error>(())
/// ```
#[macro_export]
macro_rules! print_line {
    ($text:literal $(, $value:expr)* $(,)?) => {{
        const {
            let count = <[&str]>::len(&[$(stringify!($value)),*]);
            assert!($crate::print::holes($text) == count, "the text needs a pair of braces for each value");
        }
        struct Literal;
        impl $crate::print::Text for Literal {
            const TEXT: &'static str = $text;
        }
        $crate::print::line(Literal, ($($value,)*))
    }};
}

/// The longest format of `printf`, with its newline and its NUL.
const CAPACITY: usize = 256;

pub trait Text {
    const TEXT: &'static str;
}

/// A value as `printf` takes it.
pub trait Value: Copy {
    const FORMAT: &'static str;
    fn widened(self) -> u64;
}

macro_rules! values {
    ($($format:literal, |$value:ident: $($type:ty),+| $bits:expr;)+) => {$($(
        impl Value for $type {
            const FORMAT: &'static str = $format;
            fn widened(self) -> u64 {
                let $value = self;
                $bits
            }
        }
    )+)+};
}

values! {
    "%llu", |value: bool, u8, u16, u32, u64, usize| value as u64;
    "%lld", |value: i8, i16, i32, i64, isize| value as i64 as u64;
    "%.9g", |value: f32, f64| (value as f64).to_bits();
}

/// A tuple of values.
pub trait Values {
    const FORMATS: &'static [&'static str];
    fn widened(self) -> impl AsRef<[u64]>;
}

macro_rules! tuples {
    ($($value:ident $type:ident)*) => {
        impl<$($type: Value),*> Values for ($($type,)*) {
            const FORMATS: &'static [&'static str] = &[$($type::FORMAT),*];
            fn widened(self) -> impl AsRef<[u64]> {
                let ($($value,)*) = self;
                [$($value.widened(),)* 0]
            }
        }
        tuples!(@shorter $($value $type)*);
    };
    (@shorter) => {};
    (@shorter $value:ident $type:ident $($rest:tt)*) => { tuples!($($rest)*); };
}

tuples!(a A b B c C d D e E f F g G h H);

pub const fn holes(text: &str) -> usize {
    let (mut rest, mut count) = (text.as_bytes(), 0);
    while let [_, later @ ..] = rest {
        count += matches!(rest, [b'{', b'}', ..]) as usize;
        rest = later;
    }
    count
}

struct Format<T, V>(PhantomData<(T, V)>);

impl<T: Text, V: Values> Format<T, V> {
    const BYTES: &'static [u8; CAPACITY] = &for_printf(T::TEXT, V::FORMATS);
}

const fn for_printf(text: &str, mut formats: &[&str]) -> [u8; CAPACITY] {
    let (mut bytes, mut len, mut rest) = ([0; CAPACITY], 0, text.as_bytes());
    loop {
        let (piece, taken): (&[u8], _) = match (rest, formats) {
            ([], _) => (b"\n", 0),
            ([b'{', b'}', ..], [format, others @ ..]) => {
                formats = others;
                (format.as_bytes(), 2)
            }
            ([b'%', ..], _) => (b"%%", 1),
            _ => (rest.split_at(1).0, 1),
        };
        assert!(len + piece.len() < CAPACITY, "the line is too long");
        bytes
            .split_at_mut(len)
            .1
            .split_at_mut(piece.len())
            .0
            .copy_from_slice(piece);
        if taken == 0 {
            return bytes;
        }
        (len, rest) = (len + piece.len(), rest.split_at(taken).1);
    }
}

#[cfg(target_arch = "nvptx64")]
pub fn line<T: Text, V: Values>(_: T, values: V) {
    let values = values.widened();
    // SAFETY: the format ends in a NUL, and takes one value of 8 bytes for each that there is.
    unsafe {
        core::arch::nvptx::vprintf(
            Format::<T, V>::BYTES.as_ptr(),
            values.as_ref().as_ptr().cast(),
        )
    };
}

#[cfg(not(target_arch = "nvptx64"))]
pub fn line<T: Text, V: Values>(_: T, values: V) {
    use std::string::{String, ToString};
    // It is evaluated here too, so that what a GPU's build refuses is refused.
    let _ = Format::<T, V>::BYTES;
    let values = values.widened();
    let shown = V::FORMATS
        .iter()
        .zip(values.as_ref())
        .map(|(&format, &bits)| match format {
            <u64>::FORMAT => bits.to_string(),
            <i64>::FORMAT => (bits as i64).to_string(),
            _ => f64::from_bits(bits).to_string(),
        });
    let pieces = T::TEXT.split("{}").zip(shown.chain([String::new()]));
    std::println!(
        "{}",
        pieces
            .map(|(text, value)| text.to_string() + &value)
            .collect::<String>()
    );
}

#[cfg(test)]
mod tests {
    use super::{Values, for_printf};

    #[test]
    fn each_value_gets_its_format() {
        let bytes = for_printf("{} is {}% of {}", <(f32, i8, usize)>::FORMATS);
        assert!(bytes.starts_with(b"%.9g is %lld%% of %llu\n\0"));
    }
}
