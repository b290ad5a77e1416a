//! From the bytes that editors and spreadsheets save to plain text.

use anyhow::{Result, bail};

/// Text with no byte-order mark, whose lines end in LF.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let text = match bytes {
        [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] => {
            bail!("it is a workbook or an archive: save it as TSV or CSV text")
        }
        [0xff, 0xfe, ..] | [1..=127, 0, 1..=127, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=127, 0, 1..=127, ..] => utf16(bytes, u16::from_be_bytes),
        _ => utf8_or_latin1(bytes),
    };
    if let Some((before, _)) = text.split_once('\0') {
        let line = before.split('\n').count();
        bail!("line {line}: it holds a NUL byte, so this is not a text file");
    }
    // Joined files have marks in the middle, and DOS tools end a file with Ctrl-Z.
    let text = text.trim_end_matches('\x1a').replace('\u{feff}', "");
    let endings = ["\r\r\n", "\r\n", "\r"].into_iter();
    let text = endings.fold(text, |text, ending| text.replace(ending, "\n"));
    Ok(without_fences(&text))
}

/// Blanks the Markdown fences that come along when a table is pasted.
fn without_fences(text: &str) -> String {
    let lines = text.split_inclusive('\n');
    lines
        .map(|line| if line.starts_with("```") { "\n" } else { line })
        .collect()
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> String {
    let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
    String::from_utf16_lossy(&units)
}

/// Only a tag or a note can be other than ASCII, so a wrong guess changes no figure.
fn utf8_or_latin1(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().copied().map(char::from));
    }
    text
}
