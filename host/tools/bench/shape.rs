//! Shapes, as people type them.

use std::fmt;

/// The most rows, or columns, that a 32-bit index can count.
const MAX_EXTENT: usize = i32::MAX as usize;
/// Far beyond any memory, and low enough that no count of bytes overflows.
const MAX_ELEMENTS: usize = 1 << 48;

/// M rows of N columns, both at least 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub rows: usize,
    pub columns: usize,
}

impl Shape {
    pub fn elements(self) -> usize {
        self.rows * self.columns
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}x{}", self.rows, self.columns)
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ShapeError {
    #[error("no shape is given; write one as MxN, such as 8192x4096")]
    Empty,
    #[error("{0:?} is not a shape; write it as MxN, such as 8192x4096")]
    Malformed(String),
    #[error("{0} has no element; M and N must be at least 1")]
    Zero(String),
    #[error("{0} is impossible; M and N must be below 2^31, and their product at most 2^48")]
    TooLarge(String),
}

/// Reads shapes such as `8192x4096, 29 X 17389,`. Commas, semicolons or spaces come between them.
pub fn parse_shapes(text: &str) -> Result<Vec<Shape>, ShapeError> {
    let mut shapes = Vec::new();
    for piece in text.split([',', ';']) {
        let malformed = || ShapeError::Malformed(piece.trim().into());
        let spaced = piece.replace(['x', 'X', '×', '*'], " x ");
        let words: Vec<_> = spaced.split_whitespace().collect();
        let is_number = |word: &str| word.bytes().all(|byte| byte.is_ascii_digit());
        for words in words.chunks(3) {
            match *words {
                [m, "x", n] if is_number(m) && is_number(n) => shapes.push(from_digits(m, n)?),
                _ => return Err(malformed()),
            }
        }
    }
    if shapes.is_empty() {
        return Err(ShapeError::Empty);
    }
    Ok(shapes)
}

fn from_digits(m: &str, n: &str) -> Result<Shape, ShapeError> {
    let [rows, columns] = [m, n].map(|digits| digits.parse().unwrap_or(usize::MAX));
    if rows == 0 || columns == 0 {
        return Err(ShapeError::Zero(format!("{m}x{n}")));
    }
    if rows.max(columns) > MAX_EXTENT || rows.saturating_mul(columns) > MAX_ELEMENTS {
        return Err(ShapeError::TooLarge(format!("{m}x{n}")));
    }
    Ok(Shape { rows, columns })
}

#[cfg(test)]
mod tests {
    use super::{ShapeError::*, *};

    #[test]
    fn what_people_type_is_read() {
        let expected = [(8192, 4096), (29, 17)].map(|(rows, columns)| Shape { rows, columns });
        for text in [
            "8192x4096,29x17",
            " 8192X4096 , 29 x 17, ",
            "8192×4096;29*17",
            "8192x4096 29x17",
            "8192 x 4096\n029x17,,",
        ] {
            assert_eq!(parse_shapes(text), Ok(expected.to_vec()), "{text:?}");
        }
    }

    #[test]
    fn each_fault_is_named() {
        assert_eq!(parse_shapes(" , "), Err(Empty));
        for text in [
            "8", "8x", "x8", "8x8x8", "-8x8", "+8x8", "8.5x8", "8 8", "8xx8", "８x8",
        ] {
            assert_eq!(parse_shapes(text), Err(Malformed(text.into())));
        }
        assert_eq!(parse_shapes("1,024x8"), Err(Malformed("1".into())));
        for text in ["0x8", "8x00"] {
            assert_eq!(parse_shapes(text), Err(Zero(text.into())));
        }
        for text in [
            "2147483648x1",
            "1x99999999999999999999999",
            "2000000000x2000000000",
        ] {
            assert_eq!(parse_shapes(text), Err(TooLarge(text.into())));
        }
    }
}
