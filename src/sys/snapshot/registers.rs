//! All that differs between processors.

/// Stands for a register that the kernel does not tell. Zero would read as the end of the stack.
const UNKNOWN: u64 = 1;

/// The registers that unwinding needs.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Registers {
    pub(super) pc: u64,
    pub(super) sp: u64,
    pub(super) fp: u64,
    /// The link register, where there is one.
    #[cfg_attr(target_arch = "x86_64", allow(dead_code))]
    lr: u64,
}

impl Registers {
    pub(super) fn without_frame_pointer(pc: u64, sp: u64) -> Self {
        Self { pc, sp, fp: UNKNOWN, lr: UNKNOWN }
    }

    /// As they are once a function has returned to `pc`.
    pub(super) fn after_return(pc: u64, sp: u64, fp: u64) -> Self {
        // The bits above an address may hold a pointer authentication code.
        let pc = if cfg!(target_arch = "aarch64") { pc & ADDRESS_BITS } else { pc };
        Self { pc, sp, fp, lr: pc }
    }
}

/// Whether a copy from outside unwinds with no search of the stack, which can be misled by old frames.
pub(super) const EXACT_FROM_OUTSIDE: bool = cfg!(all(target_arch = "x86_64", target_env = "gnu"));

const ADDRESS_BITS: u64 = (1 << 48) - 1;

#[cfg(target_arch = "x86_64")]
pub(super) use framehop::x86_64::UnwindRegsX86_64 as UnwindRegs;

#[cfg(target_arch = "x86_64")]
impl Registers {
    pub(super) fn interrupted(context: &libc::ucontext_t) -> Self {
        let register = |name: libc::c_int| context.uc_mcontext.gregs[name as usize] as u64;
        Self { pc: register(libc::REG_RIP), sp: register(libc::REG_RSP), fp: register(libc::REG_RBP), lr: 0 }
    }

    /// The caller's, if the current function has not touched the stack. `top` is the word at `sp`.
    pub(super) fn of_leaf_caller(self, top: u64) -> Self {
        Self::after_return(top, self.sp.wrapping_add(8), self.fp)
    }

    /// Works a missing frame pointer out from the first bytes of the function's `code`, which say how
    /// far the stack pointer is below it.
    pub(super) fn with_frame_pointer(self, code: &[u8]) -> Option<Self> {
        /// `push rbp` and `mov rbp, rsp`.
        const ENTER: [u8; 4] = [0x55, 0x48, 0x89, 0xe5];

        let entered =
            code.array_windows().position(|bytes| *bytes == ENTER).filter(|_| self.fp == UNKNOWN)?;
        let (mut code, mut fp) = (&code[entered + ENTER.len()..], self.sp);
        // Any `push`es, and then perhaps a `sub rsp`.
        while let [0x41, 0x50..=0x57, rest @ ..] | [0x50..=0x57, rest @ ..] = code {
            fp += 8;
            code = rest;
        }
        match *code {
            [0x48, 0x83, 0xec, bytes, ..] => fp += u64::from(bytes),
            [0x48, 0x81, 0xec, a, b, c, d, ..] => fp += u64::from(u32::from_le_bytes([a, b, c, d])),
            _ => {}
        }
        Some(Self { fp, ..self })
    }

    pub(super) fn for_unwinding(self) -> UnwindRegs {
        UnwindRegs::new(self.pc, self.sp, self.fp)
    }

    pub(super) fn unwound(pc: u64, registers: &UnwindRegs) -> Self {
        Self::after_return(pc, registers.sp(), registers.bp())
    }
}

#[cfg(target_arch = "aarch64")]
pub(super) use framehop::aarch64::UnwindRegsAarch64 as UnwindRegs;

#[cfg(target_arch = "aarch64")]
impl Registers {
    pub(super) fn interrupted(context: &libc::ucontext_t) -> Self {
        let machine = &context.uc_mcontext;
        Self { pc: machine.pc, sp: machine.sp, fp: machine.regs[29], lr: machine.regs[30] }
    }

    /// The caller's, if the current function has not touched the stack.
    pub(super) fn of_leaf_caller(self, _top: u64) -> Self {
        Self::after_return(self.lr, self.sp, self.fp)
    }

    pub(super) fn with_frame_pointer(self, _code: &[u8]) -> Option<Self> {
        None
    }

    pub(super) fn for_unwinding(self) -> UnwindRegs {
        let mask = framehop::aarch64::PtrAuthMask(ADDRESS_BITS);
        UnwindRegs::new_with_ptr_auth_mask(mask, self.lr, self.sp, self.fp)
    }

    pub(super) fn unwound(pc: u64, registers: &UnwindRegs) -> Self {
        Self::after_return(pc, registers.sp(), registers.fp())
    }
}
