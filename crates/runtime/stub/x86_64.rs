// The stand-in's assembly for x86-64. It continues `lazy_binding.rs`.

/// The body of the stub `\name`. No call passes anything in `r11`.
macro_rules! jump_through_slot {
    () => {
        r"lea r11, [rip + .Lslot_\name]; jmp qword ptr [r11]"
    };
}

/// Binds the slot in `r11`, then jumps to its function with the caller's arguments intact.
#[unsafe(naked)]
extern "C" fn first_call() {
    naked_asm!(
        "push rdi; push rsi; push rdx; push rcx; push r8; push r9",
        "sub rsp, 24; movsd [rsp], xmm0; movsd [rsp + 8], xmm1",
        "mov rdi, r11; call {bind}",
        "movsd xmm0, [rsp]; movsd xmm1, [rsp + 8]; add rsp, 24",
        "pop r9; pop r8; pop rcx; pop rdx; pop rsi; pop rdi",
        "jmp rax",
        bind = sym bind,
    )
}
