//! CUDA graphs and events, for timing and for tests. Both need a real GPU.

use crate::{Device, Result, Stream, backend::driver::*};
use cust::sys::{CUevent, CUgraphExec};
use std::{ptr, time::Duration};

/// Captured launches, ready to replay.
pub struct Graph {
    handle: CUgraphExec,
    device: Device,
}

impl Graph {
    /// Records what `launches` queues on `stream`, without running it.
    pub fn capture(stream: &Stream, launches: impl FnOnce() -> Result<()>) -> Result<Self> {
        let device = stream.device().clone();
        let _context = device.backend().gpu()?.enter()?;
        let (mut recording, mut handle) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the stream is live, and the recording is destroyed once, after its last use.
        unsafe {
            let begun = cuStreamBeginCapture_v2(stream.handle(), CAPTURE_THREAD_LOCAL);
            check(begun, "begin a capture")?;
            let queued = launches();
            let ended = cuStreamEndCapture(stream.handle(), &mut recording);
            let ready = queued.and(check(ended, "end a capture")).and_then(|()| {
                check(
                    cuGraphInstantiateWithFlags(&mut handle, recording, 0),
                    "prepare a graph",
                )
            });
            if !recording.is_null() {
                cuGraphDestroy(recording);
            }
            ready?;
        }
        Ok(Self { handle, device })
    }

    /// Queues the launches again.
    ///
    /// # Safety
    /// The memory that they touch is still live.
    pub unsafe fn replay(&self, stream: &Stream) -> Result<()> {
        let _context = self.device.backend().gpu()?.enter()?;
        // SAFETY: both handles are live, and the caller vouches for the memory.
        check(
            unsafe { cuGraphLaunch(self.handle, stream.handle()) },
            "replay a graph",
        )
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let _context = self.device.backend().gpu().map(|gpu| gpu.enter());
        // SAFETY: `self` owns the handle. The driver lets replays that are queued finish.
        unsafe { cuGraphExecDestroy(self.handle) };
    }
}

/// Whether `stream` is being captured. The simulator's never is.
pub fn is_capturing(stream: &Stream) -> Result<bool> {
    let Ok(gpu) = stream.device().backend().gpu() else {
        return Ok(false);
    };
    let _context = gpu.enter()?;
    let mut capturing = 0;
    // SAFETY: the stream is live.
    let status = unsafe { cuStreamIsCapturing(stream.handle(), &mut capturing) };
    check(status, "query a stream")?;
    Ok(capturing != 0)
}

/// The GPU's time for what `work` queues on `stream`. It waits for the work to end.
pub fn device_time(stream: &Stream, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let _context = stream.device().backend().gpu()?.enter()?;
    let (start, end) = (Event::new()?, Event::new()?);
    let mut milliseconds = 0.0;
    // SAFETY: the events and the stream are live.
    unsafe {
        check(cuEventRecord(start.0, stream.handle()), "record an event")?;
        work()?;
        check(cuEventRecord(end.0, stream.handle()), "record an event")?;
        check(cuEventSynchronize(end.0), "finish the stream")?;
        check(
            cuEventElapsedTime(&mut milliseconds, start.0, end.0),
            "read a time",
        )?;
    }
    Ok(Duration::from_secs_f64(f64::from(milliseconds) / 1e3))
}

/// cust's events record only on its own streams, not on a borrowed one.
struct Event(CUevent);

impl Event {
    fn new() -> Result<Self> {
        let mut event = ptr::null_mut();
        check(cuEventCreate(&mut event, 0), "make an event").map(|()| Self(event))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: `self` owns the event.
        unsafe { cuEventDestroy_v2(self.0) };
    }
}
