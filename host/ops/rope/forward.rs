//! The forward's checks, profile and launch. To the kernels, a token's heads of q and of k are one slab.

use super::raw::Rope;
use crate::ops::{fused_backward::without_sums, norm::weighting};
use gpu_kernels::{
    fused_backward,
    rope::{Args, Heads, entries},
};
use rowfuse_ops::{
    Kernels, Launch, Problem, Profile, Survey, Views, checks,
    plan::{Keeps, Work},
};
use rowfuse_rows::{PairTable, Pairing};
use rowfuse_runtime::{Error, Matrix, Result};

// SAFETY: the body stashes a head and the two tables, and keeps both weights.
unsafe impl Kernels for Rope {
    const BUILD: &'static str = crate::BUILD;

    fn describe(&self, problem: &mut Problem) -> Result<()> {
        checks::not_negative("eps", self.eps)?;
        self.describe_heads(["k", "k_out"], problem)
    }

    fn profile(&self, survey: &Survey) -> Profile {
        let mut profile = Profile::of(self.q_weight.map_or(Work::Elementwise, |_| Work::Heavy));
        (profile.keeps_spans, profile.registers) = (Keeps::Always, 80);
        profile.pairs_spans = self.pairs_spans(survey.problem);
        profile
    }

    unsafe fn queue(&self, launch: &Launch) -> Result<()> {
        let norm = without_sums(&launch.views, launch.tiling(), [None, self.rstd]);
        // SAFETY: the caller has checked the operands, and the placement was made for them.
        unsafe { launch.main(&entries::FORWARD, self.args(&launch.views, norm)) }
    }
}

/// An operand that is there if and only if `is_wanted`.
pub fn goes_with<T>(
    name: &'static str,
    operand: Option<T>,
    is_wanted: bool,
    rule: &'static str,
) -> Result<()> {
    match is_wanted {
        true => checks::present(name, operand, rule).map(drop),
        false => checks::absent(name, operand, rule),
    }
}

impl Rope {
    fn tokens(&self) -> usize {
        self.q.total_rows() / self.heads
    }

    fn key_heads(&self) -> usize {
        let rows = self.k.map_or(0, |k| k.total_rows());
        rows.checked_div(self.tokens()).unwrap_or(0)
    }

    pub(super) fn pairs_spans(&self, problem: &Problem) -> bool {
        let width = self.cos.columns as u32;
        Pairing::suits_spans(
            width,
            self.interleaved,
            problem.shape.columns,
            problem.lanes(),
        )
    }

    /// `names` are those of `k` and `k_out` in the caller's operation.
    pub(super) fn describe_heads(
        &self,
        names: [&'static str; 2],
        problem: &mut Problem,
    ) -> Result<()> {
        checks::finite("weight_offset", self.weight_offset)?;
        if self.heads == 0 {
            return Err(Error::invalid("heads", "a token must have one"));
        }
        let tokens = checks::divides("heads", self.heads, self.q.total_rows(), "rows")?;
        goes_with(
            names[1],
            self.k_out,
            self.k.is_some(),
            "the keys' input and output go together",
        )?;
        self.check_keys(names[0], self.k)?;
        self.check_keys(names[1], self.k_out)?;
        self.check_tables()?;
        self.check_norm()?;
        let heads = self.heads.saturating_add(self.key_heads());
        problem.reshape("heads", [tokens, heads, self.q.columns])?;
        let rows = problem.shape.rows as usize;
        (self.rstd).map_or(Ok(()), |it| checks::length("rstd", it.len, rows))?;

        problem.kept_slots = 2 * problem.slots_for(self.q_weight.map(Matrix::from));
        if self.pairs_spans(problem) {
            problem.cached_slots =
                problem.slots_for(Some(self.cos)) + problem.slots_for(Some(self.sin));
        }
        problem.distinguish([self.interleaved, self.pairs_spans(problem)]);
        Ok(())
    }

    pub(super) fn check_keys(&self, name: &'static str, keys: Option<Matrix>) -> Result<()> {
        let rows = self.tokens().saturating_mul(self.key_heads());
        keys.map_or(Ok(()), |it| checks::size(name, &it, rows, self.q.columns))
    }

    fn check_tables(&self) -> Result<()> {
        let (positions, width) = (self.cos.total_rows(), self.cos.columns);
        checks::divides("cos", positions, self.tokens(), "tokens")?;
        checks::at_most_rows("cos", positions)?;
        if !width.is_multiple_of(2) || width > self.q.columns {
            return Err(Error::Shape {
                argument: "cos",
                expected: format!("an even number of columns, up to {}", self.q.columns),
                found: width.to_string(),
            });
        }
        [("cos", &self.cos), ("sin", &self.sin)]
            .into_iter()
            .try_for_each(|(name, table)| {
                checks::size(name, table, positions, width)?;
                checks::no_batches(name, table)
            })
    }

    fn check_norm(&self) -> Result<()> {
        let has_key_norm = self.q_weight.is_some() && self.k.is_some();
        goes_with(
            "k_weight",
            self.k_weight,
            has_key_norm,
            "it goes with `q_weight` and the keys",
        )?;
        match (self.q_weight, self.k_weight) {
            (None, _) => checks::absent("rstd", self.rstd, "there is no norm without `q_weight`"),
            (Some(q), Some(k)) => checks::dtype("k_weight", k.dtype, &[q.dtype]),
            _ => Ok(()),
        }
    }

    /// With no keys, their view has the queries' format and no row.
    pub(super) fn heads(&self, views: &Views, q: Option<Matrix>, k: Option<Matrix>) -> Heads {
        let rows = |matrix: Option<Matrix>| matrix.map_or(0, |it| it.total_rows());
        Heads {
            queries: views.nested(q, rows(q)),
            keys: views.nested(k.or(q), rows(k)),
            query_heads: self.heads as u32,
            key_heads: self.key_heads() as u32,
        }
    }

    pub(super) fn args(&self, views: &Views, norm: fused_backward::Args) -> Args {
        let width = self.cos.columns as u32;
        // SAFETY: the tables have been checked to have this width.
        let table = |table| unsafe { PairTable::new(views.nested(table, self.tokens()), width) };
        Args {
            // SAFETY: so has the width, and the problem has fixed its columns.
            pairing: unsafe { Pairing::new(width, self.interleaved, &norm.tiling) },
            eps: self.eps,
            weighting: weighting(self.weight_offset, self.rounding),
            x: self.heads(views, Some(self.q), self.k),
            output: self.heads(views, Some(self.q_out), self.k_out),
            cos: table(self.cos),
            sin: table(self.sin),
            weights: [self.q_weight, self.k_weight.or(self.q_weight)]
                .map(|it| views.per_column(it)),
            norm,
            dy: self.heads(views, None, None),
        }
    }
}
