//! Step 6: as step 5, with a cluster of blocks for each row. Each keeps a stretch of it.

use super::{Args, stretch::Stretch};
use rowfuse_device::cluster;
use rowfuse_rows::reduce::{Reducer, Sum};

pub fn rms_norm(args: &Args) {
    let Args { x, weight, y, .. } = args;
    let row = cluster::index();
    // SAFETY: that is the launch's cluster, and a stretch leaves room for the scratch before it.
    let reducer = unsafe { Reducer::new(args.cluster) };
    let stretch = Stretch::fetch(*x, row, cluster::rank(), args.cluster);

    let own = stretch.vectors().map(|(_, x)| x.dot(x)).sum();
    let Sum([squares]) = reducer.over_team(Sum([own]));
    let rstd = args.rstd(squares);

    for (column, x) in stretch.vectors() {
        y.store(row, column, x * rstd * weight.load(0, column));
    }
}
