//! One way in to the methods of timing, and their stand-in on the simulator.

use crate::{Result, Stream};
use rowfuse_runtime::timing::{self, ColdTimer, Effort, Footprint, Pool, ROTATION_BYTES, Timing};
use std::time::Instant;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Method {
    Cold,
    /// So many calls after as many to warm up, or else as many as the effort allows.
    Sustained {
        calls: Option<usize>,
    },
}

/// Work that can be timed. It owns all the memory that it touches.
pub trait Timed {
    /// The sets of buffers that it can use.
    fn sets(&self) -> usize;

    /// Queues one call on a set.
    fn launch(&self, stream: &Stream, set: usize) -> Result<()>;

    /// Queues what brings back the inputs that calls overwrite.
    fn restore(&self, _: &Stream) -> Result<()> {
        Ok(())
    }
}

pub struct Stopwatch<'a> {
    stream: &'a Stream,
    /// Absent on the simulator.
    cold: Option<ColdTimer>,
}

impl<'a> Stopwatch<'a> {
    pub fn new(stream: &'a Stream) -> Result<Self> {
        let device = stream.device();
        let cold = (!device.is_simulator()).then(|| ColdTimer::new(device));
        Ok(Self {
            stream,
            cold: cold.transpose()?,
        })
    }

    pub fn time(&mut self, work: &impl Timed, method: Method, effort: Effort) -> Result<Timing> {
        let stream = self.stream;
        let call = |set| work.launch(stream, set);
        match (&mut self.cold, method) {
            (Some(cold), Method::Cold) => {
                let restore = || work.restore(stream);
                // SAFETY: `work` owns the memory, and is borrowed until this returns.
                unsafe { cold.time_in_place(stream, effort, work.sets(), restore, call) }
            }
            (Some(_), Method::Sustained { calls }) => match calls {
                Some(calls) => timing::sustained_calls(stream, calls, calls, || call(0)),
                None => timing::sustained(stream, effort, || call(0)),
            },
            (None, _) => {
                work.restore(stream)?;
                let start = Instant::now();
                call(0)?;
                Ok(Timing::of_readings(vec![start.elapsed().as_secs_f64()]))
            }
        }
    }
}

impl Method {
    /// The sets of buffers for calls that move `call_bytes`. Where memory is short there are fewer,
    /// which leaves them cold all the same, since L2 is flushed before each replay.
    pub fn allocate(
        self,
        stream: &Stream,
        footprint: Footprint,
        call_bytes: usize,
    ) -> Result<Pool> {
        let device = stream.device();
        let wanted = match self {
            Self::Cold if !device.is_simulator() => timing::rotation(call_bytes, ROTATION_BYTES),
            _ => 1,
        };
        // The other half is for workspace, and for the autotuner's own buffers.
        let room = device.free_bytes()? / 2 / footprint.bytes().max(1);
        Pool::new(device, footprint, wanted.min(room).max(1))
    }
}
