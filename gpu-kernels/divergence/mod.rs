//! How far each row's softmax, q, is from that of a teacher, p.
//!
//! One pass finds both softmaxes, and a second the divergence. The forward KL writes its gradient in
//! that pass. The others need a sum from it, and take a third.

pub mod entries;
mod formula;
mod softmax;

pub use formula::Formula;
pub(crate) use softmax::Softmax;

use rowfuse_rows::{
    Float, Indices, Number, Rows, Scalars, Softcap, Source, Stash, Team, Tiling, Vector,
    reduce::{Combine, Sum},
};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub tiling: Tiling,
    pub student: Rows,
    pub teacher: Rows,
    pub student_softcap: Softcap,
    pub teacher_softcap: Softcap,
    pub inverse_temperature: f32,
    pub formula: Formula,
    pub mask: Indices,
    pub divergence: Scalars,
    pub gradient: Rows,
    pub upstream: Scalars,
    pub divisor: Number,
}

pub fn divergence<T: Float>(args: &Args) {
    let team = Team::new(args.tiling);
    let (student, teacher) = (
        Stash::new(&team, args.student),
        Stash::new(&team, args.teacher),
    );
    let spans = |row| team.spans::<T>(args.student.line(row)).of(row);
    team.start(|row| {
        student.prefetch(spans(row), row);
        teacher.prefetch(spans(row), row);
    });

    // A masked row is never read, but takes part in its block's reductions.
    let counts = |row| args.mask.get(row) != Some(0);
    let fetch = |row| {
        if counts(row) {
            student.fetch(spans(row), row);
            teacher.fetch(spans(row), row);
        }
    };
    let scalars = |row| (counts(row), args.upstream.get(row), args.divisor.load());
    team.for_each_row_with(fetch, scalars, |row, (counts, upstream, divisor)| {
        let (spans, gradient, formula) = (spans(row), args.gradient.line(row), args.formula);
        let logits = |span| {
            let s = args.student_softcap.apply(student.at(row).read(span));
            (s, args.teacher_softcap.apply(teacher.at(row).read(span)))
        };
        let store = |span, s, slope| gradient.store(span, args.student_softcap.backward(s, slope));

        let mut own = [Softmax::new(args.inverse_temperature); 2];
        if counts {
            spans.for_each_with(logits, |span, (s, t)| {
                own = [own[0].include(span, s), own[1].include(span, t)];
            });
        }
        let [q, p] = Softmax::merged(own, |it| team.combine(it), |it| team.combine(it));

        // The formulas bound their logarithms, which would hide a row that has no softmax.
        let nan_or_zero = 0.0 * (q.log_sum() + p.log_sum());
        let upstream = upstream.unwrap_or(1.0) / divisor.value::<T>().unwrap_or(1.0);
        let scale = upstream * args.inverse_temperature + nan_or_zero;

        let mut sums = Sum::IDENTITY;
        if counts {
            spans.for_each_with(logits, |span, (s, t)| {
                let terms = formula.terms(q.logs(s), p.logs(t));
                sums = sums.combine(Sum(
                    [terms.divergence, terms.slope].map(|it| span.sum_of(it))
                ));
                if formula.has_centred_slopes() && gradient.is_present() {
                    store(span, s, terms.slope * scale);
                }
            });
        }
        let Sum([divergence, slopes]) = team.combine(sums);
        if team.is_leader() {
            // Rounding may leave a sum that should be 0 just below it.
            let divergence = divergence.max(0.0) + nan_or_zero;
            args.divergence
                .set(row, if counts { divergence } else { 0.0 });
        }

        if gradient.is_present() && !counts {
            spans.for_each(|span| gradient.store(span, Vector::splat(0.0)));
        } else if gradient.is_present() && !formula.has_centred_slopes() {
            spans.for_each_with(logits, |span, (s, t)| {
                store(
                    span,
                    s,
                    formula.gradient(q.logs(s), p.logs(t), slopes, scale),
                );
            });
        }
    });
}
