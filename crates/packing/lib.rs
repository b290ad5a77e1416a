//! The form in which a program holds its PTX.
//!
//! Unrolled code repeats itself in all but the numbers of its registers and labels, which hides the
//! repeats from a compressor such as a wheel's. Packing makes those numbers relative: a new name is
//! its distance from the last new one, and a known name is its age.
#![warn(missing_docs)]

use std::fmt::Write;

// They mark a relative number, and PTX has neither.
const NEW: char = '\u{1}';
const KNOWN: char = '\u{2}';

/// Makes the numbers in the names of registers and labels relative.
pub fn pack(ptx: &str) -> String {
    assert!(!ptx.contains([NEW, KNOWN]), "PTX has no control characters");
    let (mut packed, mut families, mut rest) = (String::new(), Families::default(), ptx);
    while let Some(start) = rest.find(['%', '$']) {
        let is_over = |letter: char| !letter.is_ascii_alphanumeric() && letter != '_';
        let after = &rest[start + 1..];
        let end = start + 1 + after.find(is_over).unwrap_or(after.len());
        let stem = rest[start..end].trim_end_matches(|letter: char| letter.is_ascii_digit());
        let (before, digits) = rest[..end].split_at(start + stem.len());
        packed += before;
        match digits.parse::<u16>() {
            Ok(number) if digits == "0" || !digits.starts_with('0') => {
                let (mark, relative) = families.of(stem).relative(number);
                write!(packed, "{mark}{relative}").expect("a string takes any text");
            }
            _ => packed += digits,
        }
        rest = &rest[end..];
    }
    packed + rest
}

/// The text that [`pack`] was given.
pub fn unpack(packed: &str) -> String {
    let (mut ptx, mut families, mut rest) = (String::new(), Families::default(), packed);
    while let Some(mark) = rest.find([NEW, KNOWN]) {
        let (before, after) = (&rest[..mark], &rest[mark + 1..]);
        let tail = after.trim_start_matches(|letter: char| letter.is_ascii_digit());
        let relative = after[..after.len() - tail.len()].parse();
        let stem = &before[before.rfind(['%', '$']).expect("a mark follows a name")..];
        let is_new = rest[mark..].starts_with(NEW);
        let number = (families.of(stem)).absolute(is_new, relative.expect("a mark has a number"));
        write!(ptx, "{before}{number}").expect("a string takes any text");
        rest = tail;
    }
    ptx + rest
}

/// A module has only a few stems, such as `%r` and `%rd`.
#[derive(Default)]
struct Families<'a>(Vec<(&'a str, Family)>);

impl<'a> Families<'a> {
    fn of(&mut self, stem: &'a str) -> &mut Family {
        let known = self.0.iter().position(|(name, _)| *name == stem);
        let index = known.unwrap_or_else(|| {
            self.0.push((stem, Family::default()));
            self.0.len() - 1
        });
        &mut self.0[index].1
    }
}

/// The numbers that have followed one stem.
#[derive(Default)]
struct Family {
    /// In the order of their first use.
    numbers: Vec<u16>,
    /// By number, its index in that list.
    places: Vec<Option<usize>>,
}

impl Family {
    fn relative(&mut self, number: u16) -> (char, u16) {
        let index = usize::from(number);
        self.places.resize(self.places.len().max(index + 1), None);
        if let Some(place) = self.places[index] {
            return (KNOWN, (self.numbers.len() - 1 - place) as u16);
        }
        let distance = number.wrapping_sub(self.newest());
        self.places[index] = Some(self.numbers.len());
        self.numbers.push(number);
        (NEW, distance)
    }

    fn absolute(&mut self, is_new: bool, relative: u16) -> u16 {
        if !is_new {
            return self.numbers[self.numbers.len() - 1 - usize::from(relative)];
        }
        self.numbers.push(self.newest().wrapping_add(relative));
        self.newest()
    }

    fn newest(&self) -> u16 {
        self.numbers.last().copied().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::{pack, unpack};

    #[test]
    fn any_text_comes_back() {
        for text in [
            "",
            ".reg .b32 %r<9>; mov.u32 %r7, %tid.x; add.s32 %r3, %r7, %r7; ld.b32 %r0, [%rd7+16];",
            "@%p1 bra $L__BB0_12;\n$L__BB0_12: call table$1;",
            "%r65535 %r0 %r65536 %r007 %r00 %r65535 %1 %%r1 $%r1%r1$ é%é1 %",
        ] {
            assert_eq!(unpack(&pack(text)), text);
        }
    }

    #[test]
    fn the_turns_of_an_unrolled_loop_become_equal() {
        let turn = |at| format!("add.f32 %r{}, %r{at}, %r{at};\n", at + 1);
        let packed = pack(&(98..102).map(turn).collect::<String>());
        let lines: Vec<_> = packed.lines().collect();
        assert_eq!(lines[2], lines[3]);
    }
}
