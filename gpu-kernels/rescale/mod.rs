//! Multiplies a matrix by one value on the device.

use rowfuse_rows::{
    Float, ForRows, Form, Format::Native, RowForm, Rows, Scalars, Source, Specialiser, Stash, Team,
    Tiling, entries,
};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub tiling: Tiling,
    pub is_in_place: bool,
    pub factor: Scalars,
    pub x: Rows,
    pub y: Rows,
}

fn multiply<T: Float>(args: &Args) {
    let team = Team::new(args.tiling);
    let stash = Stash::new(&team, args.x);
    let spans = |row| team.spans::<T>(args.y.line(row)).of(row);
    team.start(|_| {});
    let factor = args.factor.get_single().unwrap_or(1.0);
    if args.is_in_place && factor == 1.0 {
        return;
    }
    let fetch = |row| stash.fetch(spans(row), row);
    team.for_each_row(fetch, |row| {
        spans(row).for_each(|span| {
            args.y
                .line(row)
                .store(span, stash.at(row).read(span) * factor)
        });
    });
}

impl Form<Args> for RowForm {
    #[inline(always)]
    fn apply(self, args: &mut Args, entry: &mut Specialiser) {
        entry.tiling(&mut args.tiling, self.in_order());
        entry.format(&mut args.y, Native);
    }
}

entries! {
    pub static RESCALE: Args = multiply::<T> => {
        rescale: [F32, F16, Bf16] registers [80, 80] = RowForm::ANY;
    }
}
