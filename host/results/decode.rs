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
    let endings = ["\r\r\n", "\r\n", "\r"].into_iter();
    let text = endings.fold(text, |text, ending| text.replace(ending, "\n"));
    // DOS tools end a file with Ctrl-Z.
    let lines = text.trim_end_matches('\x1a').split_inclusive('\n');
    Ok(lines.map(without_wrapping).collect())
}

/// Files that were joined have a mark each, and a pasted table may bring its Markdown fences.
fn without_wrapping(line: &str) -> &str {
    match line.trim_start_matches('\u{feff}') {
        fence if fence.starts_with("```") => "\n",
        line => line,
    }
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
