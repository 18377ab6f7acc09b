//! A copy of a thread's registers and of the top of its stack. It holds secrets, and is never stored.

use std::{fmt, fs::File, io, os::unix::fs::FileExt};

use super::{ThreadId, registers::Registers};

/// The most that is copied. Frames beyond it are the outer ones.
const SIZE: usize = 128 * 1024;
/// Every page size is a multiple of this.
const PAGE: usize = 4096;
/// A function that calls no other may keep saved registers this far below the stack pointer.
const RED_ZONE: u64 = 128;

pub(super) struct StackCopy {
    pub(super) process: u32,
    pub(super) registers: Registers,
    /// The address of the first byte.
    start: u64,
    len: usize,
    bytes: Box<[u8]>,
}

impl fmt::Debug for StackCopy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StackCopy").finish_non_exhaustive()
    }
}

impl StackCopy {
    pub(super) fn new() -> Self {
        Self { process: 0, registers: Registers::default(), start: 0, len: 0, bytes: vec![0; SIZE].into() }
    }

    /// Copies the stack that `registers` point to. Safe in a signal handler.
    pub(super) fn fill(&mut self, process: u32, registers: Registers) {
        self.process = process;
        self.registers = registers;
        self.start = registers.sp.saturating_sub(RED_ZONE) & !(PAGE as u64 - 1);
        self.len = 0;
        // After an overflow the stack pointer is in the guard, so the first pages may be unreadable.
        for _ in 0..SIZE / PAGE {
            self.len = read_memory(process, self.start as usize, &mut self.bytes);
            if self.len > 0 {
                return;
            }
            self.start = self.start.saturating_add(PAGE as u64);
        }
    }

    pub(super) fn word(&self, address: u64) -> Option<u64> {
        let offset = usize::try_from(address.checked_sub(self.start)?).ok()?;
        Some(u64::from_ne_bytes(*self.bytes[..self.len].get(offset..)?.first_chunk()?))
    }

    /// Whether `address` is likely in the part of the stack that did not fit.
    pub(super) fn was_cut_before(&self, address: u64) -> bool {
        const LARGEST_STACK: u64 = 8 << 20;
        self.len == SIZE && (SIZE as u64..LARGEST_STACK).contains(&address.wrapping_sub(self.start))
    }
}

/// Reads up to the first page that is not mapped, and returns how much that was. Safe in a signal handler.
pub(super) fn read_memory(process: u32, address: usize, into: &mut [u8]) -> usize {
    let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
    let remote = libc::iovec { iov_base: address as *mut _, iov_len: into.len() };
    // SAFETY: the kernel writes only to `into`, and checks the other address.
    let read =
        unsafe { libc::process_vm_readv(process as i32, &raw const local, 1, &raw const remote, 1, 0) };
    usize::try_from(read).unwrap_or(0)
}

/// What the kernel shows of a thread from outside.
#[derive(Debug)]
pub(super) enum Observed {
    /// It is on a processor, or moved on while it was copied.
    Running,
    /// It waits on a futex with no timeout, which the kernel resumes after a signal.
    Parked,
    Copied(StackCopy),
}

/// Looks at a thread without disturbing it. The copy lacks the frame pointer, so one that is parked is
/// left to a signal if the caller `can_signal`.
pub(super) fn observe(process: u32, thread: ThreadId, can_signal: bool) -> io::Result<Observed> {
    let file = File::open(format!("/proc/{process}/task/{}/syscall", thread.0))?;
    let read = || {
        let mut line = [0; 256];
        file.read_at(&mut line, 0).map(|len| String::from_utf8_lossy(&line[..len]).into_owned())
    };
    // `running`, or the call's number, its six arguments if it is in one, the stack pointer and the counter.
    let line = read()?;
    let mut fields = line.split_whitespace();
    let call = fields.next().and_then(|number| number.parse::<libc::c_long>().ok());
    let values: Vec<_> =
        fields.filter_map(|hex| u64::from_str_radix(hex.strip_prefix("0x")?, 16).ok()).collect();
    match values[..] {
        [_, _, _, 0, _, _, _, _] if can_signal && call == Some(libc::SYS_futex) => Ok(Observed::Parked),
        [.., sp, pc] => {
            let mut copy = StackCopy::new();
            copy.fill(process, Registers::without_frame_pointer(pc, sp));
            Ok(if read()? == line { Observed::Copied(copy) } else { Observed::Running })
        }
        _ => Ok(Observed::Running),
    }
}
