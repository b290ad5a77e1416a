//! Result files, and the commands that read them. `docs/result-files.md` describes both.

mod cells;
mod compare;
mod decode;
mod draw;
mod number;
mod pairing;
mod plot;
mod read;
mod row;
mod table;
mod text;
mod write;

pub use compare::{CompareArgs, compare, parse_ratio};
pub use plot::{PlotArgs, plot};
pub use read::ResultFile;
pub use row::{FORMAT_VERSION, Metadata, Row, dtype_name};
pub use text::printable;
pub use write::{Format, Writer};

use std::io::{self, ErrorKind, Write};

/// Writes to standard output. A reader that has had enough, as `head` does, is no error.
fn print(text: &str) -> io::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}

fn print_warnings(warnings: &[String]) {
    for warning in warnings {
        eprintln!("warning: {}", printable(warning));
    }
}
