//! Runs a kind's unfused baseline on the operands of its fused calls.

use super::{
    cell::Cell, data::Carver, expect::Claim, failure::Failure, stopwatch::Timed, verify::verify,
    workload::Workload,
};
use crate::{
    DType, Result, Stream, bf16, f16,
    raw::Matrix,
    spec::unfused::{Steps, Unfused},
};
use rowfuse_runtime::timing::Pool;

pub struct Baseline {
    dtype: DType,
    unfused: &'static Unfused,
    /// The cell's calls, with an output of its own for any that works in place.
    pub workload: Workload,
    /// All the calls share it.
    scratch: Vec<Matrix>,
    _scratch_memory: Pool,
    /// The peak memory beyond the inputs and outputs of the fused calls.
    pub extra_bytes: usize,
}

impl Baseline {
    pub fn new(stream: &Stream, cell: &Cell, unfused: &'static Unfused) -> Result<Self> {
        let (mut calls, mut own_outputs) = (cell.calls(), 0);
        for operand in calls
            .timed
            .iter_mut()
            .flat_map(|it| it.operands.values_mut())
        {
            if operand.host.take().is_some() {
                own_outputs += cell.shape.elements() * operand.dtype.size();
            }
        }
        let workload = Workload::new(stream, cell, calls)?;

        let shapes = (unfused.scratch)(cell.dtype, cell.shape.rows, cell.shape.columns);
        let carve = |carver: &mut Carver| {
            Vec::from_iter(
                shapes
                    .iter()
                    .map(|it| carver.matrix(it.dtype, it.rows, it.columns)),
            )
        };
        let mut measured = Carver::new(0);
        carve(&mut measured);
        let memory = Pool::new(stream.device(), measured.footprint, 1)?;
        Ok(Self {
            dtype: cell.dtype,
            unfused,
            extra_bytes: measured.footprint.bytes() + own_outputs + workload.handed_on_bytes(),
            workload,
            scratch: carve(&mut Carver::new(memory.base(0))),
            _scratch_memory: memory,
        })
    }

    /// The claims about the fused calls. It leaves no result of theirs behind.
    pub fn claims(&mut self, stream: &Stream) -> Result<Vec<Claim>, Failure> {
        let claims = self.workload.check(stream)?;
        self.workload.reset(stream)?;
        Ok(claims)
    }

    /// Runs the first set, and checks it.
    pub fn check(&self, stream: &Stream, claims: &[Claim]) -> Result<(), Failure> {
        self.launch(stream, 0)?;
        let slack = self.unfused.slack * epsilon(self.dtype);
        verify(self.workload.probe(stream), claims, slack)
    }
}

impl Timed for Baseline {
    fn sets(&self) -> usize {
        self.workload.sets()
    }

    fn launch(&self, stream: &Stream, set: usize) -> Result<()> {
        // SAFETY: the operands are the workload's and the scratch, and each step keeps them apart.
        let steps = unsafe { Steps::new(stream, self.dtype) };
        (self.unfused.queue)(&steps, &self.workload.set(set).timed, &self.scratch)
    }
}

fn epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::Bf16 => bf16::EPSILON.into(),
        DType::F16 => f16::EPSILON.into(),
        _ => f32::EPSILON.into(),
    }
}
