//! Result files, and the commands that read them. `docs/result-files.md` describes both.

mod cells;
mod compare;
mod decode;
mod draw;
mod gate;
mod json;
mod limits;
mod number;
mod output;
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

fn print_warnings(warnings: &[String]) {
    for warning in warnings {
        crate::tools::console::note(&format!("warning: {}", printable(warning)));
    }
}
