//! The stand-in driver's assembly. `scripts/check-aarch64.sh` runs each test with the driver that
//! it needs.

use rowfuse_runtime::{Device, Error};

unsafe extern "C" {
    // It has more arguments than there are registers for.
    #[rustfmt::skip]
    fn cuLaunchKernel(
        a: i64,
        b: i64,
        c: i64,
        d: i64,
        e: i64,
        f: i64,
        g: i64,
        h: i64,
        i: i64,
        j: i64,
        k: i64,
    ) -> i32;
    fn cuTexRefSetMipmapLevelClamp(texture: i64, least: f32, most: f32) -> i32;
    safe fn cuInit(flags: u32) -> i32;
}

#[test]
#[ignore = "it needs a machine with no driver"]
fn with_no_driver_there_is_no_device() {
    let opened = Device::cuda(0);
    assert!(matches!(opened, Err(Error::NoDevice { reason }) if reason.contains("not installed")));
}

#[test]
#[ignore = "it needs driver.c as libcuda.so.1"]
fn with_a_driver_every_argument_arrives() {
    assert_eq!(
        cuInit(0),
        500,
        "the driver must be driver.c, which lacks it"
    );
    for call in ["the call that binds", "a later call"] {
        // SAFETY: driver.c only compares the numbers.
        let statuses = unsafe {
            [
                cuLaunchKernel(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11),
                cuTexRefSetMipmapLevelClamp(1, 2.5, 3.5),
            ]
        };
        assert_eq!(statuses, [0, 0], "{call}");
    }
}
