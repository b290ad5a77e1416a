//! Rotary position embedding of the queries and the keys, after an RMSNorm of each head if asked.
//!
//! A row is one head, and a slab is a token: its query heads, and then its key heads.

mod backward;
pub mod entries;

use crate::{
    fused_backward,
    norm::{Norm, Rms, Weighting},
};
use rowfuse_device::hint::rarely;
use rowfuse_rows::{
    Float, Format, Held, Line, Nested, PairTable, Pairing, PerColumn, Row, Source, Spans, Stash,
    TableStash, Team, Vector,
};

/// The heads of both the queries and the keys, which have one format.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Heads {
    pub queries: Nested,
    pub keys: Nested,
    /// For each token.
    pub query_heads: u32,
    pub key_heads: u32,
}

impl Source for Heads {
    fn format(&self) -> Format {
        self.queries.format()
    }

    #[inline(always)]
    fn line(&self, row: Row) -> Line {
        let Some(head) = row.in_slab().checked_sub(self.query_heads) else {
            return (self.queries).pick(row, row.slab() * self.query_heads + row.in_slab());
        };
        let line = self.keys.pick(row, row.slab() * self.key_heads + head);
        // The compiler would merge the two arms into one that indexes the arguments, in local memory.
        rarely();
        line
    }
}

/// The forward has no `dy` and no sums, and writes `norm.rstd`. A backward with no weights has no `x`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub pairing: Pairing,
    pub eps: f32,
    pub weighting: Weighting,
    pub x: Heads,
    /// y, or dx.
    pub output: Heads,
    pub cos: PairTable,
    pub sin: PairTable,
    /// Of the queries and of the keys, in one format.
    pub weights: [PerColumn; 2],
    pub norm: fused_backward::Args,
    pub dy: Heads,
}

pub fn forward<T: Float>(args: &Args) {
    let (team, pairing) = (Team::new(args.norm.tiling), args.pairing);
    let inputs = Inputs::new(args, Some(&team));
    let spans = pairing.spans::<T>(&team, args.x.line(team.row(0)));
    team.start(|row| inputs.prefetch(spans, row));

    let fetch = |row| inputs.fetch(spans, row);
    team.for_each_row(
        fetch,
        #[inline(always)]
        |row| {
            let (spans, x, weight) = (spans.of(row), inputs.x.at(row), inputs.weight(row));
            let statistics = (weight.is_present())
                .then(|| Rms::statistics(&team, spans, |span| x.read(span), args.eps));
            let output = args.output.line(row);
            pairing.for_each(
                spans,
                #[inline(always)]
                |span| match statistics {
                    Some(statistics) => {
                        let normalized = args.weighting.rounded(statistics.normalize(x.read(span)));
                        normalized * args.weighting.factor(&weight, span)
                    }
                    None => x.read(span),
                },
                #[inline(always)]
                |span, own, partners| {
                    let (cos, sin) = (inputs.cos.read(row, span), inputs.sin.read(row, span));
                    let [second, first] = turned(own, cos, partners * sin);
                    output.store(span, pairing.choose(span, [first, second, own]));
                },
            );
            if let Some(statistics) = statistics.filter(|_| team.is_leader()) {
                args.norm.rstd.set(row, statistics.rstd);
            }
        },
    );
}

/// `own * cos + across`, and the same less `across`.
#[inline(always)]
fn turned<T: Float>(own: Vector<T>, cos: Vector<T>, across: Vector<T>) -> [Vector<T>; 2] {
    [
        own.mul_add(cos, across),
        own.mul_add(cos, across.map(|it| -it)),
    ]
}

struct Inputs<'a> {
    args: &'a Args,
    pairing: Pairing,
    x: Stash<Heads>,
    dy: Stash<Heads>,
    cos: TableStash,
    sin: TableStash,
    weights: [Stash<Line>; 2],
}

impl<'a> Inputs<'a> {
    /// With no team, all comes from the cache.
    #[inline(always)]
    fn new(args: &'a Args, team: Option<&Team>) -> Self {
        let pairing = team.map_or(args.pairing.lane_by_lane(), |_| args.pairing);
        let heads = |heads| team.map_or(Stash::through_cache(heads), |it| Stash::new(it, heads));
        let weight = |line| team.map_or(Stash::through_cache(line), |it| Stash::kept(it, line));
        Self {
            args,
            pairing,
            x: heads(args.x),
            dy: heads(args.dy),
            cos: args.cos.stash(team, pairing),
            sin: args.sin.stash(team, pairing),
            weights: [
                weight(args.weights[0].line()),
                weight(args.weights[1].line()),
            ],
        }
    }

    #[inline(always)]
    fn prefetch<T: Float>(&self, spans: Spans<T>, row: Row) {
        self.x.prefetch(spans, row);
        self.dy.prefetch(spans, row);
    }

    #[inline(always)]
    fn fetch<T: Float>(&self, spans: Spans<T>, row: Row) {
        self.x.fetch(spans, row);
        self.dy.fetch(spans, row);
        self.cos.fetch(spans, row);
        self.sin.fetch(spans, row);
        self.weights[0].fetch(spans, row);
        self.weights[1].fetch(spans, row);
    }

    fn is_key(&self, row: Row) -> bool {
        row.in_slab() >= self.args.output.query_heads
    }

    #[inline(always)]
    fn weight(&self, row: Row) -> Held {
        match self.is_key(row) {
            true => self.weights[1].at(row),
            false => self.weights[0].at(row),
        }
    }
}
