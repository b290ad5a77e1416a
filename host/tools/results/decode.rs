//! From a file's bytes to lines of text.

use anyhow::{Result, bail};

/// UTF-8, or UTF-16 after a byte-order mark. A byte that is neither becomes U+FFFD. Lines end in LF.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let (text, _, _) = encoding_rs::UTF_8.decode(bytes);
    if let Some((before, _)) = text.split_once('\0') {
        let line = before.split('\n').count();
        bail!("line {line}: it holds a NUL byte: save it as TSV or CSV text in UTF-8");
    }
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    Ok(text.split_inclusive('\n').map(without_wrapping).collect())
}

/// Files that were joined have a mark each, and a pasted table may bring its Markdown fences.
fn without_wrapping(line: &str) -> &str {
    match line.trim_start_matches('\u{feff}') {
        fence if fence.starts_with("```") => "\n",
        line => line,
    }
}
