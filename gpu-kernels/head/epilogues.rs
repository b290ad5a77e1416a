//! The softmax on the accumulators. A lane has two rows of each strip.

use core::{array, f32::consts::LOG2_E};
use rowfuse_device::{Slice, SliceMut, hint, math, warp};
use rowfuse_rows::{Softcap, Vector, softmax::exp};
use rowfuse_tiles::{
    Bf16, Engine, Epilogue, F32, Factors, Fragment, Input, Listed, Output, PANEL, Rounded, Tile,
    Writer,
};

/// A term is `exp(logit - reference)` over 2 to this power. That leaves more room above the reference.
pub const HEADROOM: f32 = 32.0;
/// Up to 2 to this power, neither a row's sum nor its inverse times a gradient leaves f32.
const LARGEST_POWER: f32 = 64.0;
/// Below this, a probability is 0. A bound keeps it from being multiplied by an infinity.
pub const LEAST_LOG: f32 = -200.0;

/// How the sums become logits.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Logits {
    pub x: Input<Bf16>,
    pub weight: Input<Bf16>,
    /// One row, or empty.
    pub bias: Input<Bf16>,
    pub scale: f32,
    pub softcap: Softcap,
    pub inverse_temperature: f32,
    /// The target of each slot, and where its logit goes: after the cap for terms, before it for measures.
    pub columns: SliceMut<u32>,
    pub own: SliceMut<f32>,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub logits: Logits,
    /// Says that there is no bias, scale, temperature or tilt.
    pub is_plain: bool,
    /// For each slot, as [`ordered`] gives them.
    pub references: Slice<i32>,
    /// Each slot's terms are multiplied by `level + tilt * (logit - reference)`. Where these are empty,
    /// a level is 1 and a tilt 0. No level is negative.
    pub levels: Slice<f32>,
    pub tilts: Slice<f32>,
    /// Gets the terms, with 0 for the target. It may be empty.
    pub terms: Output<Bf16>,
    /// Gets what a tile knows of each row: the sum of its terms, or a packet of measures.
    pub parts: Output<F32>,
    /// A row whose reference is far too low raises its peak to its largest logit, and makes this list
    /// of pieces ask for the product again.
    pub peaks: SliceMut<i32>,
    pub again: SliceMut<u32>,
    pub tiles: Listed,
}

/// Makes the order of floats' bits that of their values, and undoes that.
pub fn ordered(bits: i32) -> i32 {
    bits ^ (bits >> 31 & i32::MAX)
}

/// The values of a fragment that a lane works on at once: two pairs in each of its rows.
type Square = Vector<Bf16>;

impl Logits {
    /// A logit after the cap and the temperature.
    #[inline(always)]
    pub fn score(&self, logit: f32) -> f32 {
        self.softcap.apply(Square::splat(logit)).lane(0) * self.inverse_temperature
    }

    /// Its score, but finite, or masked logits would give `exp(-inf + inf)`.
    #[inline(always)]
    pub fn reference_at(&self, logit: f32) -> f32 {
        self.score(logit).max(f32::MIN)
    }

    /// Whether a fragment has a target, or columns beyond the classes.
    #[inline(always)]
    fn has_gaps(&self, sums: &Fragment, targets: [u32; 2]) -> bool {
        let left = sums.place[1];
        let has_target = targets.map(|target| target.wrapping_sub(left) < PANEL);
        warp::warp_vote_any(has_target[0] | has_target[1] | (left + PANEL > self.weight.size()[0]))
    }

    #[inline(always)]
    pub(super) fn biased(&self, sums: Fragment) -> Fragment {
        if self.bias.is_empty() {
            sums
        } else {
            sums + self.bias.load_first_row(sums.place)
        }
    }

    /// Square `at` of a fragment.
    #[inline(always)]
    pub(super) fn uncapped(&self, sums: &Fragment, at: usize) -> Square {
        Square::from_fn(|index| sums.values[8 * at + index]) * self.scale
    }

    #[inline(always)]
    fn capped(&self, sums: &Fragment, at: usize) -> Square {
        self.softcap.apply(self.uncapped(sums, at))
    }

    /// Either of those with minus infinity at the targets, whose logits it stores, and beyond the classes.
    /// `before` is raised to the logits that are left of a target, and `peaks` to the target's own.
    #[inline(always)]
    fn with_gaps(
        &self,
        logits: Square,
        sums: &Fragment,
        at: usize,
        targets: [u32; 2],
        [before, peaks]: [&mut [f32; 2]; 2],
    ) -> Square {
        let column = |first: u32, index: usize| first + (index / 4 * 8 + index % 2) as u32;
        let ([row, first], mut kept) = (sums.place_of(8 * at), [0.0; 8]);
        let mut own = [None; 2];
        for (index, kept) in kept.iter_mut().enumerate() {
            let (half, column) = (half(index), column(first, index));
            let is_gap = column == targets[half] || column >= self.weight.size()[0];
            *kept = if is_gap {
                f32::NEG_INFINITY
            } else {
                logits.lane(index)
            };
            if column == targets[half] {
                own[half] = Some(logits.lane(index));
            } else if column < targets[half] {
                before[half] = before[half].max(*kept);
            }
        }
        for (half, own) in own.iter().enumerate() {
            if let Some(own) = *own {
                self.own.set(row as usize + 8 * half, own);
                peaks[half] = peaks[half].max(own);
            }
        }
        Square::from_fn(|index| kept[index])
    }

    #[inline(always)]
    pub(super) fn multiply<E: Engine>(&self, tiles: &Listed, epilogue: &impl Epilogue) {
        E::multiply(&Factors::new(self.x, self.weight), tiles, epilogue);
    }
}

/// This lane's two rows.
#[inline(always)]
pub(super) fn rows_of(fragment: &Fragment) -> [usize; 2] {
    let row = fragment.place_of(0)[0] as usize;
    [row, row + 8]
}

/// Combines the values of the four lanes that share a row.
#[inline(always)]
pub(super) fn across_row(value: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let value = combine(value, warp::warp_shuffle_xor(value, 1));
    combine(value, warp::warp_shuffle_xor(value, 2))
}

/// Or the compiler would put off a sum until the tile's end, and spill its terms.
#[inline(always)]
pub(super) fn now(sum: f32) -> f32 {
    f32::from_bits(hint::unhoisted(sum.to_bits()))
}

/// Which of a lane's two rows has its value `index`.
const fn half(index: usize) -> usize {
    index / 2 % 2
}

struct Terms<'a>(&'a Args);

/// What a lane knows of its two rows.
struct Rows {
    targets: [u32; 2],
    references: [f32; 2],
    /// What is added to the exponents. With no tilt that has the level, which then costs nothing.
    offsets: [f32; 2],
    levels: [f32; 2],
    tilts: [f32; 2],
    totals: [f32; 2],
    peaks: [f32; 2],
}

impl Terms<'_> {
    /// One stretch of code with no branch, unless the fragment `has_gaps`.
    #[inline(always)]
    fn of(
        &self,
        logits: &Logits,
        sums: &Fragment,
        has_gaps: bool,
        rows: &mut Rows,
    ) -> Rounded<Bf16> {
        let mut terms = Rounded::zeros(sums.place);
        for at in 0..4 {
            let raised = [&mut [0.0; 2], &mut rows.peaks];
            let mut capped = match has_gaps {
                true => logits.with_gaps(logits.capped(sums, at), sums, at, rows.targets, raised),
                false => logits.capped(sums, at),
            };
            let values: [f32; 8] = array::from_fn(|index| {
                let (capped, half) = (capped.lane(index), half(index));
                let gap = capped * logits.inverse_temperature - rows.references[half];
                let term = math::exp2(math::fma(gap, LOG2_E, rows.offsets[half]));
                (rows.peaks[half], rows.totals[half]) =
                    (rows.peaks[half].max(capped), rows.totals[half] + term);
                match self.0.is_plain {
                    true => term,
                    false => {
                        term * math::fma(rows.tilts[half], gap.max(LEAST_LOG), rows.levels[half])
                    }
                }
            });
            if has_gaps {
                // A gap's slope must be finite.
                capped = capped.map(|it| if it == f32::NEG_INFINITY { 0.0 } else { it });
            }
            terms.set_square(
                at,
                logits
                    .softcap
                    .backward(capped, Square::from_fn(|index| values[index])),
            );
        }
        terms
    }

    #[inline(always)]
    fn send(&self, sums: Fragment, rows: &mut Rows, writer: &mut Writer) {
        let Args {
            mut logits,
            is_plain,
            terms,
            ..
        } = *self.0;
        if is_plain {
            (logits.scale, logits.inverse_temperature) = (1.0, 1.0);
        }
        let sums = &if is_plain { sums } else { logits.biased(sums) };
        writer.send(
            &terms,
            match logits.has_gaps(sums, rows.targets) {
                false => self.of(&logits, sums, false, rows),
                true => self.of(&logits, sums, true, rows),
            },
        );
    }
}

impl Epilogue for Terms<'_> {
    #[inline(always)]
    fn finish<const PANELS: usize>(
        &self,
        tile: &Tile,
        strip: [Fragment; PANELS],
        writer: &mut Writer,
    ) {
        let (args, rows) = (self.0, rows_of(&strip[0]));
        let [levels, tilts] = [(args.levels, 1.0), (args.tilts, 0.0)]
            .map(|(all, usual)| rows.map(|row| if all.is_empty() { usual } else { all.get(row) }));
        let own = &mut Rows {
            targets: rows.map(|row| args.logits.columns.get(row)),
            references: rows.map(|row| f32::from_bits(ordered(args.references.get(row)) as u32)),
            offsets: levels.map(|level| match args.is_plain && !args.levels.is_empty() {
                true => math::log2(level * math::exp2(-HEADROOM)),
                false => -HEADROOM,
            }),
            levels,
            tilts,
            totals: [0.0; 2],
            peaks: [f32::MIN; 2],
        };
        for &sums in &strip {
            self.send(sums, own, writer);
        }
        let Rows {
            references,
            totals,
            peaks,
            ..
        } = *own;
        for half in 0..2 {
            let sum = across_row(totals[half], |one, other| one + other);
            if warp::lane_id().is_multiple_of(4) {
                args.parts.set(
                    [rows[half] as u32, tile.column / (PANELS as u32 * PANEL)],
                    sum,
                );
            }
            let is_far = (peaks[half] - references[half]) * LOG2_E > LARGEST_POWER + HEADROOM;
            if is_far && !args.peaks.is_empty() {
                args.peaks
                    .fetch_max(rows[half], ordered(peaks[half].to_bits() as i32));
                args.again.fetch_max(0, tile.end_row);
            }
        }
    }
}

/// Of some logits: the largest, and the sums of the terms relative to that and of the terms times their
/// logarithms. The largest is from before the cap, whose rounding would make ties and break them.
#[derive(Clone, Copy)]
pub struct Measure {
    pub top: f32,
    pub sum: f32,
    pub moment: f32,
}

impl Measure {
    pub const NONE: Self = Self {
        top: f32::NEG_INFINITY,
        sum: 0.0,
        moment: 0.0,
    };

    /// The same sums, relative to a logit that is no less.
    #[inline(always)]
    pub fn under(self, top: f32, logits: &Logits) -> Self {
        let gap = (logits.reference_at(self.top) - logits.reference_at(top)).max(LEAST_LOG);
        Self {
            top,
            sum: exp(gap) * self.sum,
            moment: exp(gap) * math::fma(gap, self.sum, self.moment),
        }
    }
}

/// For each row of a tile but its target: a [`Measure`], and the largest logit that is left of the target.
struct Measures<'a>(&'a Args);

impl Measures<'_> {
    #[inline(always)]
    fn include(&self, squares: [[Square; 2]; 4], measures: &mut [Measure; 2]) {
        let (logits, mut tops) = (&self.0.logits, measures.map(|it| it.top));
        let logit = |index: usize| squares[index / 8][0].lane(index % 8);
        let capped = |index: usize| squares[index / 8][1].lane(index % 8);
        (0..32).for_each(|index| tops[half(index)] = tops[half(index)].max(logit(index)));
        *measures = [0, 1].map(|half| measures[half].under(tops[half], logits));
        let references = tops.map(|top| logits.reference_at(top));
        for index in 0..32 {
            let gap = capped(index) * logits.inverse_temperature - references[half(index)];
            let measure = &mut measures[half(index)];
            measure.sum += exp(gap);
            measure.moment = math::fma(exp(gap), gap.max(LEAST_LOG), measure.moment);
        }
        for measure in measures {
            [measure.sum, measure.moment] = [measure.sum, measure.moment].map(now);
        }
    }
}

impl Epilogue for Measures<'_> {
    #[inline(always)]
    fn finish<const PANELS: usize>(&self, tile: &Tile, strip: [Fragment; PANELS], _: &mut Writer) {
        let (args, logits, rows) = (self.0, &self.0.logits, rows_of(&strip[0]));
        let targets = rows.map(|row| logits.columns.get(row));
        let (mut measures, mut before) = ([Measure::NONE; 2], [f32::NEG_INFINITY; 2]);
        for &sums in &strip {
            let (sums, mut squares) = (&logits.biased(sums), [[Square::splat(0.0); 2]; 4]);
            for (at, square) in squares.iter_mut().enumerate() {
                *square = [logits.uncapped(sums, at), logits.capped(sums, at)];
            }
            if logits.has_gaps(sums, targets) {
                for (at, [uncapped, capped]) in squares.iter_mut().enumerate() {
                    let gapped = |square: Square, before: &mut [f32; 2]| {
                        logits.with_gaps(square, sums, at, targets, [before, &mut [0.0; 2]])
                    };
                    // The second call's store is the one that stays.
                    let own = logits
                        .softcap
                        .is_present()
                        .then(|| gapped(*capped, &mut [0.0; 2]));
                    *uncapped = gapped(*uncapped, &mut before);
                    *capped = own.unwrap_or(*uncapped);
                }
            }
            self.include(squares, &mut measures);
            let is_left = |half: usize| sums.place[1] + PANEL <= targets[half];
            before = array::from_fn(|half| {
                if is_left(half) {
                    measures[half].top
                } else {
                    before[half]
                }
            });
        }
        for half in 0..2 {
            let Measure { top, sum, moment } =
                measures[half].under(across_row(measures[half].top, f32::max), logits);
            let [sum, moment] = [sum, moment].map(|it| across_row(it, |one, other| one + other));
            let packet = [top, sum, moment, across_row(before[half], f32::max)];
            if warp::lane_id().is_multiple_of(4) {
                let place = [
                    rows[half] as u32,
                    4 * (tile.column / (PANELS as u32 * PANEL)),
                ];
                args.parts.set_packet(place, packet.map(f32::to_bits));
            }
        }
    }
}

#[inline(always)]
pub(super) fn terms<E: Engine>(args: &Args) {
    args.logits.multiply::<E>(&args.tiles, &Terms(args));
}

#[inline(always)]
pub(super) fn measures<E: Engine>(args: &Args) {
    args.logits.multiply::<E>(&args.tiles, &Measures(args));
}
