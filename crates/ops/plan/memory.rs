//! What a device's memory asks of each multiprocessor.
//!
//! A trip to memory takes about as long on any card, so the bytes that must be on their way grow
//! with the bandwidth.

use rowfuse_runtime::DeviceInfo;

/// The bytes a second for each multiprocessor that the planner's constants are stated for.
const UNIT_BANDWIDTH: f32 = 25.4e9;
/// What keeps the memory busy, for each multiprocessor.
const BYTES_IN_FLIGHT: f32 = 49_000.0;
/// The most that a multiprocessor has on its way while its threads do heavy work on four spans each.
const HEAVY_IN_FLIGHT: f32 = 56_000.0;

/// A multiprocessor's share of the bandwidth, in that unit. It is 1 if the driver does not tell.
pub fn speed(device: &DeviceInfo) -> f32 {
    match device.memory_bandwidth {
        0 => 1.0,
        bandwidth => bandwidth as f32 / device.multiprocessors as f32 / UNIT_BANDWIDTH,
    }
}

/// Whether the memory wants more on its way than threads of four spans can have.
pub fn is_hungry(device: &DeviceInfo) -> bool {
    in_flight(BYTES_IN_FLIGHT, device) > HEAVY_IN_FLIGHT
}

/// `bytes` in flight at the unit, for this device. Too few cost far more than too many, so slower
/// memory, whose latency may be longer, gets no fewer.
pub fn in_flight(bytes: f32, device: &DeviceInfo) -> f32 {
    bytes * speed(device).max(1.0)
}
