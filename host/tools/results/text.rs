//! Keeps free text on one line, in one cell, and out of a spreadsheet's formulas.

use std::fmt::Write;

/// Writes control characters, and spaces at either end, as Rust would. A text that a spreadsheet
/// would evaluate gets an apostrophe in front.
pub fn escape(text: &str) -> String {
    let mut escaped = String::from(if is_formula(text) { "'" } else { "" });
    for (start, character) in text.char_indices() {
        let at_an_end = start == 0 || start + character.len_utf8() == text.len();
        match character {
            '\\' | '\t' | '\n' | '\r' => escaped.extend(character.escape_default()),
            _ if is_unprintable(character) || (at_an_end && character.is_whitespace()) => {
                let _ = write!(escaped, "{}", character.escape_unicode());
            }
            _ => escaped.push(character),
        }
    }
    escaped
}

/// Undoes [`escape`]. A backslash that starts no escape stays.
pub fn unescape(text: &str) -> String {
    let unguarded = text.strip_prefix('\'').filter(|rest| is_formula(rest));
    let mut rest = unguarded.unwrap_or(text);
    let mut plain = String::with_capacity(rest.len());
    while let Some((before, after)) = rest.split_once('\\') {
        let (character, tail) = escaped_character(after).unwrap_or(('\\', after));
        plain.push_str(before);
        plain.push(character);
        rest = tail;
    }
    plain + rest
}

/// For a terminal or an SVG: the text on one line, with no control character.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unprintable(character) {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// Apostrophes in front count too, so that the guard can be told from the text.
fn is_formula(text: &str) -> bool {
    text.trim_start_matches('\'')
        .starts_with(['=', '+', '-', '@'])
}

/// Control characters, line breaks, the byte-order mark, and the two that XML forbids.
fn is_unprintable(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}'
        )
}

/// What follows a backslash, as a character and the rest.
fn escaped_character(text: &str) -> Option<(char, &str)> {
    let character = match text.bytes().next()? {
        b'\\' => '\\',
        b't' => '\t',
        b'n' => '\n',
        b'r' => '\r',
        _ => {
            let digits = text.strip_prefix("u{")?;
            let end = digits.bytes().take(7).position(|byte| byte == b'}')?;
            let code = u32::from_str_radix(&digits[..end], 16).ok()?;
            return Some((char::from_u32(code)?, &digits[end + 1..]));
        }
    };
    Some((character, &text[1..]))
}
