//! The source of the stand-in `libcuda.a`. `build.rs` adds the target's assembly and the list of
//! functions.
#![no_std]

use core::{
    arch::{global_asm, naked_asm},
    ffi::{CStr, c_char, c_int, c_void},
    sync::atomic::{AtomicPtr, Ordering},
};

unsafe extern "C" {
    fn dlopen(file: *const c_char, mode: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
}

/// Where a stub jumps: to `first_call` until it is bound.
#[repr(C)]
struct Slot {
    target: AtomicPtr<c_void>,
    name: *const c_char,
}

/// `CUDA_ERROR_STUB_LIBRARY`, the driver's own code for "this is not the real driver".
extern "C" fn no_driver() -> c_int {
    34
}

/// `cuGetErrorString` has to work with no driver too, or cust panics when it prints an error.
extern "C" fn explain_no_driver(_status: c_int, text: &mut *const c_char) -> c_int {
    *text = c"no CUDA driver is installed".as_ptr();
    0
}

/// `CUDA_ERROR_NOT_FOUND`, for a function that is newer than the driver.
extern "C" fn no_function() -> c_int {
    500
}

extern "C" fn bind(slot: &Slot) -> *mut c_void {
    const RTLD_NOW: c_int = 2;
    // SAFETY: the name ends in a NUL. The library is never closed.
    let driver = unsafe { dlopen(c"libcuda.so.1".as_ptr(), RTLD_NOW) };
    if driver.is_null() {
        // SAFETY: `stubs!` ends each name in a NUL.
        return match unsafe { CStr::from_ptr(slot.name) }.to_bytes() {
            b"cuGetErrorString" => explain_no_driver as *mut c_void,
            _ => no_driver as *mut c_void,
        };
    }
    // SAFETY: `stubs!` ends each name in a NUL.
    let function = unsafe { dlsym(driver, slot.name) };
    if function.is_null() {
        return no_function as *mut c_void;
    }
    slot.target.store(function, Ordering::Release);
    function
}

/// Each stub is hidden, so that it never stands in for the real function in another library, and
/// has sections of its own, so that the linker drops those that are not called.
macro_rules! stubs {
    ($($name:ident)*) => {
        global_asm!(
            ".macro stub name",
            r".pushsection .text.\name; .globl \name; .hidden \name; .type \name, %function",
            r".balign 4; \name:",
            jump_through_slot!(),
            ".popsection",
            r#".pushsection .data.\name, "aw"; .balign 8"#,
            r".Lslot_\name: .quad {first_call}, .Lname_\name",
            r#".Lname_\name: .asciz "\name"; .popsection"#,
            ".endm",
            $(concat!("stub ", stringify!($name)),)*
            first_call = sym first_call,
        );
    };
}
