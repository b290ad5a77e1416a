//! Numbers as spreadsheets write them, in any locale.

use anyhow::{Result, anyhow, bail, ensure};

const MARKS: [char; 2] = ['.', ','];
/// These only ever group digits.
const SPACERS: [char; 6] = [' ', '\u{a0}', '\u{202f}', '\u{2009}', '\'', '\u{2019}'];

/// What a file's numbers show about its decimal mark, which decides what `1,234` means.
#[derive(Clone, Copy, Debug, Default)]
pub struct Locale {
    point: bool,
    comma: bool,
    /// The cells are separated by semicolons, as in countries that write a decimal comma.
    semicolons: bool,
}

/// How one number uses points and commas.
#[derive(Clone, Copy, PartialEq)]
enum Marks {
    None,
    Decimal(char),
    /// One mark with three digits after it, which may be either kind.
    Either(char),
}

impl Locale {
    /// Takes note of a number's decimal mark, if it has one beyond doubt.
    pub fn learn(&mut self, text: &str) {
        let marks = marks(text);
        self.point |= marks == Marks::Decimal('.');
        self.comma |= marks == Marks::Decimal(',');
    }

    pub fn separated_by(mut self, delimiter: u8) -> Self {
        self.semicolons = delimiter == b';';
        self
    }

    /// A figure, or `None` for the ways of writing that there is none.
    pub fn figure(self, text: &str) -> Result<Option<f64>> {
        const ABSENT: [&str; 7] = ["", "-", "na", "n/a", "#n/a", "null", "none"];
        let formula_error = text.starts_with('#') && text.ends_with('!');
        if formula_error || ABSENT.iter().any(|word| text.eq_ignore_ascii_case(word)) {
            return Ok(None);
        }
        let decimal = match marks(text) {
            Marks::None => '.',
            Marks::Decimal(mark) => mark,
            Marks::Either(mark) => self.decimal_mark(mark)?,
        };
        Ok(Some(parse(text, decimal)?).filter(|value| !value.is_nan()))
    }

    /// A whole number that is not negative.
    pub fn count(self, text: &str) -> Result<Option<u64>> {
        if let Ok(exact) = text.parse() {
            return Ok(Some(exact));
        }
        let value = match marks(text) {
            // It is whole, so unless these digits are zeros the mark groups them.
            Marks::Either(mark) if !text.ends_with("000") => Some(parse(text, other(mark))?),
            _ => self.figure(text)?,
        };
        let Some(value) = value else { return Ok(None) };
        let exact = 0.0..(1u64 << f64::MANTISSA_DIGITS) as f64;
        let whole = exact.contains(&value) && value.fract() == 0.0;
        ensure!(whole, "is not a whole number from 0 up");
        if let Some((mantissa, _)) = text.split_once(['e', 'E']) {
            let digits = mantissa.bytes().filter(u8::is_ascii_digit).count();
            let complete = digits >= (value as u64).to_string().len();
            ensure!(complete, "may have been rounded: write all its digits");
        }
        Ok(Some(value as u64))
    }

    fn decimal_mark(self, found: char) -> Result<char> {
        match (self.point, self.comma) {
            (true, false) => Ok('.'),
            (false, true) => Ok(','),
            (false, false) if found == '.' && !self.semicolons => Ok('.'),
            _ => bail!(
                "is ambiguous, as {found:?} may be a decimal mark or separate thousands: \
                 write it with four decimals, or with no separator"
            ),
        }
    }
}

fn other(mark: char) -> char {
    if mark == '.' { ',' } else { '.' }
}

fn marks(text: &str) -> Marks {
    let Some(place) = text.rfind(MARKS) else {
        return Marks::None;
    };
    let (mark, before) = (char::from(text.as_bytes()[place]), &text[..place]);
    if before.contains(mark) {
        Marks::Decimal(other(mark))
    } else if !before.starts_with('0') && is_grouped(text, &[mark]) {
        Marks::Either(mark)
    } else {
        Marks::Decimal(mark)
    }
}

/// Whether `text` is one to three digits, and then groups of three.
fn is_grouped(text: &str, separators: &[char]) -> bool {
    let mut groups = text.split(separators).enumerate();
    groups.all(|(index, group)| {
        let shortest = if index == 0 { 1 } else { 3 };
        (shortest..=3).contains(&group.len()) && group.bytes().all(|byte| byte.is_ascii_digit())
    })
}

fn parse(text: &str, decimal: char) -> Result<f64> {
    let separators = [&SPACERS[..], &[other(decimal)]].concat();
    let (whole, fraction) = text.split_at(text.find(decimal).unwrap_or(text.len()));
    let whole = if is_grouped(whole, &separators) {
        whole.replace(&separators[..], "")
    } else {
        whole.into()
    };
    let plain = whole + &fraction.replacen(decimal, ".", 1);
    plain.parse().map_err(|_| anyhow!("is not a number"))
}

#[cfg(test)]
mod tests {
    use super::Locale;

    fn locale(numbers: &[&str]) -> Locale {
        let mut locale = Locale::default();
        numbers.iter().for_each(|number| locale.learn(number));
        locale
    }

    #[test]
    fn a_number_that_has_one_reading_needs_no_locale() {
        for text in [
            "2931.5",
            "2931,5",
            "2,931.5",
            "2.931,50",
            "2 931,5",
            "2'931.5",
            "2,9315E+03",
        ] {
            assert_eq!(locale(&[]).figure(text).unwrap(), Some(2931.5), "{text}");
        }
        assert_eq!(locale(&[]).figure("0,046").unwrap(), Some(0.046));
        for text in ["1,2,3", "1.2.3", "12 34", "1,23.4", "1.5 ms", "."] {
            assert!(locale(&[]).figure(text).is_err(), "{text}");
        }
    }

    #[test]
    fn the_other_numbers_settle_one_that_has_two() {
        assert_eq!(locale(&["0,5"]).figure("1,234").unwrap(), Some(1.234));
        assert_eq!(locale(&["0,5"]).figure("1.234").unwrap(), Some(1234.0));
        assert_eq!(locale(&["0.5"]).figure("1,234").unwrap(), Some(1234.0));
        assert_eq!(locale(&["7"]).figure("1.234").unwrap(), Some(1.234));
        assert!(locale(&["7"]).figure("1,234").is_err());
        assert!(locale(&["0.5", "0,5"]).figure("1.234").is_err());
    }

    #[test]
    fn counts_are_whole_and_exact() {
        for text in [
            "8192",
            "8192.0",
            "8,192",
            "8.192",
            "8 192",
            "8192,00",
            "8.192E+03",
        ] {
            assert_eq!(locale(&["0.5"]).count(text).unwrap(), Some(8192), "{text}");
        }
        assert_eq!(locale(&["0.5"]).count("576,000").unwrap(), Some(576_000));
        assert_eq!(locale(&["0,5"]).count("576,000").unwrap(), Some(576));
        for text in ["-1", "1.5", "1.05E+06", "inf", "1e30"] {
            assert!(locale(&["0.5"]).count(text).is_err(), "{text}");
        }
    }
}
