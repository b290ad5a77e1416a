//! Runs one case on a stream.

use super::{
    image::{Image, Outputs},
    verdict::{check_bits, check_same, check_values},
};
use crate::{
    Buffer, Device, Stream,
    spec::{Call, Case, Inputs},
};
use anyhow::{Context, Result};
use rowfuse_ops::Extent;
use std::collections::BTreeMap;

/// NaN in every float type, so it spoils any sum that it enters.
pub(super) const NAN_POISON: u8 = 0xFF;

/// Large and finite in every float type, so it spoils a maximum too, which skips NaN. It also shows
/// an output that should be NaN and was never written.
const LARGE_POISON: u8 = 0x7B;

/// Queues a call whose operands stay live until the stream has been synchronised.
pub type Launch<'a> = &'a dyn Fn(&Call, &Stream) -> crate::Result<()>;

/// A stream, and memory that its cases share: freeing memory would stall all other streams.
pub struct Tester {
    stream: Stream,
    pool: Buffer<u8>,
    tight: bool,
}

impl Tester {
    pub fn new(device: &Device) -> crate::Result<Self> {
        Ok(Self {
            stream: Stream::new(device)?,
            pool: Buffer::uninitialized(device, 0)?,
            tight: device.is_simulator(),
        })
    }

    /// Repeats each call with an allocation for each operand that ends where the operand does, and
    /// with an uninitialised workspace. The simulator and compute-sanitizer then see stray reads.
    pub(super) fn with_tight_allocations(self) -> Self {
        Self {
            tight: true,
            ..self
        }
    }

    pub fn device(&self) -> &Device {
        self.stream.device()
    }

    /// Checks the results, that nothing else is written, and that a second call gives the same bits.
    pub fn check(&mut self, case: &Case) -> Result<()> {
        self.check_with(case, &launch)
    }

    /// As [`check`](Self::check), with another way to launch.
    pub fn check_with(&mut self, case: &Case, launch: Launch) -> Result<()> {
        let planned = &case.planned(self.device())?;
        let inputs = Inputs::new(planned);
        let outputs = self.outputs(planned, &inputs, launch)?;
        check_values(planned, &inputs, &outputs)?;

        let image = Image::new(planned, &inputs, LARGE_POISON);
        let after = match self.tight {
            true => self.run_tight(planned, &image, launch)?,
            false => self.run_pooled(planned, &image, launch)?,
        };
        check_same(planned, &outputs, &image.outputs(after)?).context("a second call differs")?;

        for rows in &case.excerpts {
            let excerpt =
                (case.clone()).set(|it| (it.first_row, it.rows) = (rows.start, rows.len()));
            self.check_excerpt(&excerpt, &outputs, launch)
                .with_context(|| format!("rows {rows:?} differ in a call of their own"))?;
        }
        Ok(())
    }

    /// Checks that `launch` changes no byte, not even of an output.
    pub fn check_untouched(&mut self, case: &Case, launch: Launch) -> Result<()> {
        let case = &case.planned(self.device())?;
        let image = Image::new(case, &Inputs::new(case), LARGE_POISON);
        image.check_unchanged(&self.run_pooled(case, &image, launch)?)
    }

    /// The outputs of one call of a planned case.
    pub(super) fn outputs(
        &mut self,
        case: &Case,
        inputs: &Inputs,
        launch: Launch,
    ) -> Result<Outputs> {
        let image = Image::new(case, inputs, NAN_POISON);
        image.outputs(self.run_pooled(case, &image, launch)?)
    }

    fn check_excerpt(&mut self, excerpt: &Case, whole: &Outputs, launch: Launch) -> Result<()> {
        let excerpt = &excerpt.planned(self.device())?;
        let outputs = self.outputs(excerpt, &Inputs::new(excerpt), launch)?;
        for (&role, bytes) in outputs.iter().filter(|(role, _)| excerpt.goes_by_row(role)) {
            let start = excerpt.first_row * (bytes.len() / excerpt.rows);
            check_bits(excerpt, role, &whole[&role][start..][..bytes.len()], bytes)?;
        }
        Ok(())
    }

    /// The memory after a call on a copy of the whole image, guard zones and all.
    fn run_pooled(&mut self, case: &Case, image: &Image, launch: Launch) -> Result<Vec<u8>> {
        let len = image.bytes.len();
        if self.pool.len() < len {
            self.pool = Buffer::uninitialized(self.device(), len.next_power_of_two())?;
        }
        self.pool.write(&self.stream, 0, &image.bytes)?;
        let start = self.pool.as_raw().address;
        let call = case.call(|role| start + image.origin(role) as u64);
        launch(&call, &self.stream)?;
        Ok(self.pool.read(&self.stream, 0..len)?)
    }

    fn run_tight(&self, case: &Case, image: &Image, launch: Launch) -> Result<Vec<u8>> {
        let mut buffers = BTreeMap::new();
        for (&role, region) in &image.regions {
            let buffer = match case.extent(role) {
                Extent::Workspace => Buffer::uninitialized(self.device(), region.len()),
                _ => Buffer::from_slice(&self.stream, &image.bytes[region.clone()]),
            };
            buffers.insert(role, buffer?);
        }
        let start = |role| buffers[&case.host(role).0].as_raw().address;
        let call = case.call(|role| start(role) + case.lead_bytes(role) as u64);
        launch(&call, &self.stream)?;
        self.stream.synchronize()?;

        let mut after = image.bytes.clone();
        buffers.retain(|role, _| case.extent(role) != Extent::Workspace);
        for (role, buffer) in &buffers {
            after[image.regions[role].clone()].copy_from_slice(&buffer.to_vec(&self.stream)?);
        }
        Ok(after)
    }
}

/// The ordinary [`Launch`].
pub(super) fn launch(call: &Call, stream: &Stream) -> crate::Result<()> {
    // SAFETY: a tester keeps the operands live, and to itself, until the stream has run.
    unsafe { call.launch(stream) }
}
