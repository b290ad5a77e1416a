use crate::{Device, Error, Plan, Result, Stream, raw::*};
pub trait Kernels {}
impl Kernels for NormForward {}
impl Kernels for NormBackward {}
impl Kernels for CrossEntropy {}
impl Kernels for CrossEntropyBackward {}
fn absent<T>() -> Result<T> {
    Err(Error::invalid("operation", "no kernel is built"))
}
pub fn plan<K: Kernels + ?Sized>(_: &K, _: &Device) -> Result<Plan> {
    absent()
}
pub fn workspace_bytes<K: Kernels + ?Sized>(_: &K, _: &Device) -> Result<usize> {
    absent()
}
pub unsafe fn launch<K: Kernels + ?Sized>(_: &K, _: &Stream) -> Result<()> {
    absent()
}
/// The legal plans that are worth timing, the default one first.
pub fn candidates<K: Kernels + ?Sized>(_: &K, _: &Device) -> Result<Vec<Plan>> {
    absent()
}
/// Text that is equal for two operations if the same plans suit both.
pub fn problem_key<K: Kernels + ?Sized>(_: &K) -> Result<String> {
    absent()
}
