//! A cell on the device: its sets of buffers, filled, and the library's calls on them.

use super::{
    cell::Cell,
    data::POISON,
    expect::{Claim, claims},
    failure::Failure,
    operands::{Operands, present},
    probe::Probe,
    stopwatch::Timed,
    verify::verify,
};
use crate::{
    Buffer, Plan, Result, Stream,
    spec::{Call, benchmark::Calls},
};
use rowfuse_ops::Extent;
use rowfuse_runtime::timing::Pool;

/// Every operand of its calls lies in its pool or its workspace, and one stream uses them.
pub struct Workload {
    pub calls: Calls,
    pool: Pool,
    sets: Vec<Operands>,
    /// All the calls share it, as they would in a training step.
    workspace: Buffer<u8>,
}

impl Workload {
    /// Allocates the cell's buffers and fills its inputs.
    pub fn new(stream: &Stream, cell: &Cell, calls: Calls) -> Result<Self> {
        let footprint = Operands::at(&calls, cell.data, 0).footprint;
        let pool = (cell.method).allocate(stream, footprint, cell.traffic().total())?;
        let sets = (0..pool.sets()).map(|set| Operands::at(&calls, cell.data, pool.base(set)));
        let mut workload = Self {
            sets: sets.collect(),
            calls,
            pool,
            workspace: Buffer::uninitialized(stream.device(), 0)?,
        };
        workload.provide_workspace(stream)?;
        workload.reset(stream)?;
        Ok(workload)
    }

    pub fn set(&self, index: usize) -> &Operands {
        &self.sets[index]
    }

    pub fn probe<'a>(&'a self, stream: &'a Stream) -> Probe<'a> {
        Probe {
            stream,
            pool: &self.pool,
        }
    }

    /// Makes the timed calls use these plans, in order.
    pub fn use_plans(&mut self, stream: &Stream, plans: &[Plan]) -> Result<()> {
        for set in &mut self.sets {
            for (call, &plan) in set.timed.iter_mut().zip(plans) {
                call.options_mut().plan = Some(plan);
            }
        }
        self.provide_workspace(stream)
    }

    /// Poisons the outputs, fills the inputs and makes the setup calls.
    pub fn reset(&mut self, stream: &Stream) -> Result<()> {
        self.pool.fill(stream, POISON)?;
        self.fill_inputs(stream)?;
        let mut setups = self.sets.iter().flat_map(|set| &set.setup);
        setups.try_for_each(|call| self.launch_call(stream, call))
    }

    /// Runs the first set's calls, and checks each. Returns the claims about the timed ones.
    pub fn check(&self, stream: &Stream) -> Result<Vec<Claim>, Failure> {
        let (set, probe) = (&self.sets[0], self.probe(stream));
        if let Some((case, setup)) = self.calls.setup.as_ref().zip(set.setup.as_ref()) {
            verify(probe, &claims(probe, case, setup, None)?, 0.0)?;
        }
        let mut all = Vec::new();
        for (case, call) in self.calls.timed.iter().zip(&set.timed) {
            let expected = claims(probe, case, call, set.setup.as_ref())?;
            self.launch_call(stream, call)?;
            verify(probe, &expected, 0.0)?;
            all.extend(expected);
        }
        Ok(all)
    }

    /// The memory that the timed calls need beyond their inputs and outputs.
    pub fn extra_bytes(&self, stream: &Stream) -> Result<usize> {
        Ok(self.handed_on_bytes() + largest_workspace(stream, &self.sets[0].timed)?)
    }

    /// What one timed call stores only for the next.
    pub fn handed_on_bytes(&self) -> usize {
        let [first, second] = &self.sets[0].timed[..] else {
            return 0;
        };
        let is_read = |address| {
            present(second).any(|(it, matrix)| !it.is_output() && matrix.address == address)
        };
        let kept = present(first).filter(|(it, matrix)| it.is_output() && is_read(matrix.address));
        kept.map(|(_, it)| it.rows * it.columns * it.dtype.size())
            .sum()
    }

    /// Whether a call overwrites its input.
    pub fn works_in_place(&self) -> bool {
        let mut operands = self.calls.timed.iter().flat_map(|it| it.operands.values());
        operands.any(|operand| operand.host.is_some())
    }

    fn provide_workspace(&mut self, stream: &Stream) -> Result<()> {
        let bytes = largest_workspace(stream, self.sets[0].calls())?;
        if bytes > self.workspace.len() {
            stream.synchronize()?;
            self.workspace = Buffer::uninitialized(stream.device(), bytes)?;
            for set in &mut self.sets {
                let calls = set.setup.iter_mut().chain(&mut set.timed);
                for call in calls {
                    let mut operands = call.operands().into_iter();
                    if let Some(index) = operands.position(|(it, _)| it.extent == Extent::Workspace)
                    {
                        call.put_operand(index, self.workspace.as_raw().into());
                    }
                }
            }
        }
        Ok(())
    }

    fn fill_inputs(&self, stream: &Stream) -> Result<()> {
        for set in &self.sets {
            for (seed, &(array, data)) in (1..).zip(&set.inputs) {
                // SAFETY: the pool holds the array, and pads it.
                unsafe { data.fill(stream, array, seed) }?;
            }
        }
        Ok(())
    }

    fn launch_call(&self, stream: &Stream, call: &Call) -> Result<()> {
        // SAFETY: `self` owns the operands, and freeing them waits for the kernels.
        unsafe { call.launch(stream) }
    }
}

impl Timed for Workload {
    fn sets(&self) -> usize {
        self.sets.len()
    }

    fn launch(&self, stream: &Stream, set: usize) -> Result<()> {
        let mut calls = self.sets[set].timed.iter();
        calls.try_for_each(|call| self.launch_call(stream, call))
    }

    fn restore(&self, stream: &Stream) -> Result<()> {
        if self.works_in_place() {
            self.fill_inputs(stream)?;
        }
        Ok(())
    }
}

fn largest_workspace<'a>(
    stream: &Stream,
    calls: impl IntoIterator<Item = &'a Call>,
) -> Result<usize> {
    let mut sizes = calls
        .into_iter()
        .map(|call| call.workspace_bytes(stream.device()));
    sizes.try_fold(0, |largest, bytes| Ok(bytes?.max(largest)))
}
