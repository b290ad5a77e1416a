//! The maximum of a row, found two 16-bit elements at a time, and the pass that an online softmax makes.

use super::{Held, MAX_BATCH, Span, Spans, Taken};
use crate::{Float, Vector};
use core::{array, hint::select_unpredictable, marker::PhantomData};

/// The extremes of some elements, as they are stored: one for each place in a word. It skips NaN.
#[derive(Clone, Copy)]
pub struct Peak<T> {
    largest: u32,
    /// At most 0, which is what lanes outside the row hold. The compiler drops it unless it is used.
    least: u32,
    element: PhantomData<T>,
}

impl<T: Float> Peak<T> {
    /// That of no elements: minus infinity.
    pub fn none() -> Self {
        Self {
            largest: T::LOWEST,
            least: 0,
            element: PhantomData,
        }
    }

    /// Takes in the lanes that lie in the row, of an operand in the element type.
    pub fn include(self, span: Span<T>, values: Taken<T>) -> Self {
        let (largest, least) = match values {
            Taken::Packed([a, b, c, d]) => {
                let largest = T::larger(T::larger(a, b), T::larger(c, d));
                (
                    select_unpredictable(span.is_whole(), largest, T::LOWEST),
                    T::lesser(T::lesser(a, b), T::lesser(c, d)),
                )
            }
            Taken::Open(values) => {
                let word = |value| Vector::<T>::splat(value).pack::<T>(0)[0];
                (word(span.max_of(values)), word(-(values * -1.0).max()))
            }
        };
        Self {
            largest: T::larger(self.largest, largest),
            least: T::lesser(self.least, least),
            ..self
        }
    }

    pub fn value(self) -> f32 {
        T::unpack(self.largest, 0).max(T::unpack(self.largest, T::PER_WORD - 1))
    }

    /// The largest magnitude.
    pub fn magnitude(self) -> f32 {
        let least = T::unpack(self.least, 0).min(T::unpack(self.least, T::PER_WORD - 1));
        self.value().max(-least)
    }
}

impl Held {
    /// That of all of a thread's spans, in a row of the element type.
    #[inline(always)]
    pub fn peak<T: Float>(&self, spans: Spans<T>) -> Peak<T> {
        spans.fold_with(|span| self.take(span), Peak::none(), Peak::include)
    }

    /// Folds over a row of the element type, and tells `raise` the maximum so far before `include` sees
    /// a group of spans. That is all of a thread's on chip, and otherwise a few, whatever the entry's batch.
    #[inline(always)]
    pub fn fold_under_max<T: Float, A: Copy>(
        &self,
        spans: Spans<T>,
        mut state: A,
        raise: impl Fn(A, f32) -> A,
        include: impl Fn(A, Span<T>, Taken<T>) -> A,
    ) -> A {
        let take = |span| self.take(span);
        let fringe = spans.fringe().map(|span| (span, take(span)));
        let mut peak = fringe.map_or(Peak::none(), |(span, it)| Peak::none().include(span, it));
        let is_batched = !self.on_chip && spans.batch as usize == MAX_BATCH;
        let take_batch = |step: u32| -> [_; MAX_BATCH] {
            let mut spans = spans;
            spans.first.row_exists &= step < spans.steps;
            array::from_fn(|index| match is_batched {
                true => take(spans.nth(step + index as u32)),
                false => Taken::Packed([0; 4]),
            })
        };
        let (mut step, mut batch) = (0, take_batch(0));
        loop {
            if is_batched {
                let span = |at: usize| spans.nth(step + at as u32);
                peak = (0..MAX_BATCH).fold(peak, |peak, at| peak.include(span(at), batch[at]));
                state = raise(state, peak.value());
                #[allow(
                    clippy::needless_range_loop,
                    reason = "an iterator would keep the array in memory"
                )]
                for at in 0..MAX_BATCH {
                    state = include(state, span(at), batch[at]);
                }
                // At the top of the loop, the assembler would wait for each load before the next.
                batch = take_batch(step + MAX_BATCH as u32);
            } else {
                let left = spans.steps - step;
                let steps = if self.on_chip {
                    left
                } else {
                    left.min(MAX_BATCH as u32)
                };
                let some = Spans {
                    first: spans.nth(step),
                    steps,
                    ..spans
                };
                some.for_each_packed(take, |span, values| peak = peak.include(span, values));
                state = raise(state, peak.value());
                some.for_each_packed(
                    take,
                    #[inline(always)]
                    |span, values| state = include(state, span, values),
                );
            }
            step += MAX_BATCH as u32;
            if self.on_chip || step >= spans.steps {
                break;
            }
        }
        match fringe {
            Some((span, values)) => include(state, span, values),
            None => state,
        }
    }
}
