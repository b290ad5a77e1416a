//! One kernel's PTX, compiled by the driver.

use super::driver::*;
use crate::{Error, Result};
use cust::sys::{CUfunction, CUmodule};
use std::{
    ffi::{CStr, CString},
    ptr,
};

const LOG_BYTES: usize = 4096;

/// It is made and dropped with its context current.
pub struct Loaded {
    module: CUmodule,
    pub function: CUfunction,
}

// SAFETY: the driver lets any thread use these handles.
unsafe impl Send for Loaded {}
// SAFETY: as above.
unsafe impl Sync for Loaded {}

impl Loaded {
    /// cust would turn the compiler's newer errors into "unknown error", and drop its log.
    pub fn new(name: &str, ptx: &str) -> Result<Self> {
        let [entry, text] = [name, ptx].map(|text| CString::new(text).unwrap_or_default());
        let mut log = [0; LOG_BYTES];
        let options = [JIT_ERROR_LOG, JIT_ERROR_LOG_BYTES];
        let mut values = [
            log.as_mut_ptr().cast(),
            ptr::without_provenance_mut(LOG_BYTES - 1),
        ];
        let mut module = ptr::null_mut();
        // SAFETY: the text ends in a NUL, and the log has the size that is given.
        let status = unsafe {
            cuModuleLoadDataEx(
                &mut module,
                text.as_ptr(),
                2,
                options.as_ptr(),
                values.as_mut_ptr(),
            )
        };
        if status != 0 {
            let log = CStr::from_bytes_until_nul(&log)
                .unwrap_or_default()
                .to_string_lossy();
            let message = format!("{name}: {}. {}", describe(status), log.trim());
            return Err(Error::Driver {
                action: "compile a kernel's PTX",
                code: status,
                message: message.trim_end_matches(['.', ' ']).into(),
            });
        }
        let mut loaded = Self {
            module,
            function: ptr::null_mut(),
        };
        // SAFETY: the module is live, and the name ends in a NUL.
        let status = unsafe { cuModuleGetFunction(&mut loaded.function, module, entry.as_ptr()) };
        check(status, "find a kernel").map(|()| loaded)
    }

    pub fn get(&self, attribute: u32) -> Result<u32> {
        let mut value = 0;
        // SAFETY: `self` keeps the function alive.
        let status = unsafe { cuFuncGetAttribute(&mut value, attribute, self.function) };
        check(status, "describe a kernel").map(|()| value)
    }

    pub fn set(&self, attribute: u32, value: u32) -> Result<()> {
        // SAFETY: `self` keeps the function alive.
        check(
            unsafe { cuFuncSetAttribute(self.function, attribute, value) },
            "set up a kernel",
        )
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: `self` owns the module.
        unsafe { cuModuleUnload(self.module) };
    }
}
