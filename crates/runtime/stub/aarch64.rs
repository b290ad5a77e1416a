// The stand-in's assembly for aarch64. It continues `lazy_binding.rs`.

/// The body of the stub `\name`. Any call may clobber `x16` and `x17`, and a jump through them may
/// land on a function that is guarded by BTI.
macro_rules! jump_through_slot {
    () => {
        r"adrp x16, .Lslot_\name; add x16, x16, :lo12:.Lslot_\name; ldar x17, [x16]; br x17"
    };
}

/// Binds the slot in `x16`, then jumps to its function with the caller's arguments intact.
#[unsafe(naked)]
extern "C" fn first_call() {
    naked_asm!(
        "stp x29, x30, [sp, -96]!; mov x29, sp",
        "stp x0, x1, [sp, 16]; stp x2, x3, [sp, 32]; stp x4, x5, [sp, 48]; stp x6, x7, [sp, 64]",
        "stp d0, d1, [sp, 80]",
        "mov x0, x16; bl {bind}; mov x17, x0",
        "ldp d0, d1, [sp, 80]",
        "ldp x0, x1, [sp, 16]; ldp x2, x3, [sp, 32]; ldp x4, x5, [sp, 48]; ldp x6, x7, [sp, 64]",
        "ldp x29, x30, [sp], 96",
        "br x17",
        bind = sym bind,
    )
}
