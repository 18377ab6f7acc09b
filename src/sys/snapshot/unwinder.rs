//! Turns a copy of a stack into addresses, by the unwind tables of the process that it came from.

use std::{borrow::Cow, ops::Range, slice};

use framehop::{
    CacheNative, ExplicitModuleSectionInfo, FrameAddress, Module, MustNotAllocateDuringUnwind, Unwinder as _,
    UnwinderNative,
};

use super::{
    copy::{StackCopy, read_memory},
    registers::Registers,
};
use crate::sys::{
    images::{self, Image},
    unwind::DEPTH,
};

/// The stack is searched only this near its top, where the C library and the missing registers are.
const SEARCHED_FRAMES: usize = 8;
const SEARCHED_WORDS: u64 = 1024;
/// A word is taken for a return address if this many frames unwind from it.
const CONVINCING_FRAMES: usize = 5;

type Table = Cow<'static, [u8]>;

pub(super) struct Unwinder {
    tables: UnwinderNative<Table, MustNotAllocateDuringUnwind>,
    cache: CacheNative<MustNotAllocateDuringUnwind>,
    images: Vec<Image>,
}

/// Why a frame's caller is not known.
enum Stop {
    /// It is beyond the copy.
    Cut,
    Lost,
}

/// The addresses of a stack of this process; `None` if there are none.
pub(super) fn unwind_own(copy: &StackCopy) -> Option<Vec<usize>> {
    let mut addresses = [0; DEPTH];
    let mut len = 0;
    // SAFETY: the unwinder is gone before a library can be unloaded.
    images::while_loaded(|| len = unsafe { Unwinder::of_this_process() }.unwind(copy, &mut addresses));
    (len > 0).then(|| addresses[..len].to_vec())
}

impl Unwinder {
    /// # Safety
    /// It must not unwind through a library that has been unloaded since.
    pub(super) unsafe fn of_this_process() -> Self {
        Self::new(&images::loaded(), |table| {
            // SAFETY: the table is mapped and constant while its image is loaded.
            Cow::Borrowed(unsafe { slice::from_raw_parts(table.start as *const u8, table.len()) })
        })
    }

    pub(super) fn new(images: &[Image], read: impl Fn(&Range<usize>) -> Table) -> Self {
        let wide = |range: &Range<usize>| range.start as u64..range.end as u64;
        let mut tables = UnwinderNative::new();
        for image in images.iter().filter(|image| !image.eh_frame.is_empty()) {
            let base = image.code.start as u64;
            let sections = ExplicitModuleSectionInfo {
                base_svma: base,
                eh_frame_svma: Some(wide(&image.eh_frame)),
                eh_frame: Some(read(&image.eh_frame)),
                eh_frame_hdr_svma: Some(wide(&image.eh_frame_hdr)),
                eh_frame_hdr: Some(read(&image.eh_frame_hdr)),
                ..ExplicitModuleSectionInfo::default()
            };
            tables.add_module(Module::new(String::new(), wide(&image.code), base, sections));
        }
        Self { tables, cache: CacheNative::new_in(), images: images.to_vec() }
    }

    /// Writes an address inside each frame's current instruction, innermost first, and returns how many.
    /// Does not allocate.
    pub(super) fn unwind(&mut self, copy: &StackCopy, addresses: &mut [usize; DEPTH]) -> usize {
        let mut frame = copy.registers;
        addresses[0] = frame.pc as usize;
        for (len, address) in addresses.iter_mut().enumerate().skip(1) {
            let caller = match self.caller(copy, frame, len == 1) {
                Ok(caller) => Some(caller),
                Err(Stop::Lost) => self
                    .caller_by_prologue(copy, frame)
                    .or_else(|| if len <= SEARCHED_FRAMES { self.search(copy, frame) } else { None }),
                Err(Stop::Cut) => None,
            };
            let Some(caller) = caller else { return len };
            frame = caller;
            // A return address belongs to the instruction after the call, which may be on another line.
            *address = frame.pc as usize - 1;
        }
        DEPTH
    }

    fn is_code(&self, address: u64) -> bool {
        self.images.iter().any(|image| image.code.contains(&(address as usize)))
    }

    fn caller(&mut self, copy: &StackCopy, frame: Registers, innermost: bool) -> Result<Registers, Stop> {
        let caller = if self.is_code(frame.pc) {
            let address = match FrameAddress::from_return_address(frame.pc) {
                Some(address) if !innermost => address,
                _ => FrameAddress::from_instruction_pointer(frame.pc),
            };
            let mut registers = frame.for_unwinding();
            let mut read = |address| copy.word(address).ok_or(());
            match self.tables.unwind_frame(address, &mut registers, &mut self.cache, &mut read) {
                Ok(Some(pc)) => Registers::unwound(pc, &registers),
                Err(framehop::Error::CouldNotReadStack(at)) if copy.was_cut_before(at) => {
                    return Err(Stop::Cut);
                }
                _ => return Err(Stop::Lost),
            }
        } else {
            // A call through a bad pointer has run no instruction yet.
            frame.of_leaf_caller(copy.word(frame.sp).unwrap_or(0))
        };
        if self.is_code(caller.pc) { Ok(caller) } else { Err(Stop::Lost) }
    }

    /// For a copy from outside, which lacks the frame pointer that the standard library's functions use.
    fn caller_by_prologue(&mut self, copy: &StackCopy, frame: Registers) -> Option<Registers> {
        let mut code = [0; 64];
        let len = read_memory(
            copy.process,
            self.function_start(copy.process, (frame.pc as usize).checked_sub(1)?)?,
            &mut code,
        );
        self.caller(copy, frame.with_frame_pointer(&code[..len])?, false).ok()
    }

    /// By the sorted index of `.eh_frame_hdr`, whose entries start with a function's offset from it.
    fn function_start(&self, process: u32, address: usize) -> Option<usize> {
        const HEADER: usize = 12;
        const ENTRY: usize = 8;

        let index = &self.images.iter().find(|image| image.code.contains(&address))?.eh_frame_hdr;
        let (mut entries, mut found) = (0..index.len().checked_sub(HEADER)? / ENTRY, None);
        while !entries.is_empty() {
            let (middle, mut offset) = (entries.start.midpoint(entries.end), [0; 4]);
            read_memory(process, index.start + HEADER + middle * ENTRY, &mut offset);
            let start = index.start.wrapping_add_signed(i32::from_ne_bytes(offset) as isize);
            if start <= address {
                found = Some(start);
                entries.start = middle + 1;
            } else {
                entries.end = middle;
            }
        }
        found
    }

    /// Looks up the stack for the caller of a frame that cannot be unwound: musl has no unwind tables, and
    /// on Arm a copy from outside lacks the link register. A frame pointer is saved just below its return address.
    fn search(&mut self, copy: &StackCopy, frame: Registers) -> Option<Registers> {
        (0..SEARCHED_WORDS).find_map(|word| {
            let at = frame.sp.checked_add(word * 8)?;
            let candidate = Registers::after_return(copy.word(at)?, at + 8, copy.word(at - 8)?);
            (self.is_code(candidate.pc) && self.is_convincing(copy, candidate)).then_some(candidate)
        })
    }

    fn is_convincing(&mut self, copy: &StackCopy, mut frame: Registers) -> bool {
        for _ in 0..CONVINCING_FRAMES {
            match self.caller(copy, frame, false) {
                Ok(caller) => frame = caller,
                Err(Stop::Cut) => return true,
                Err(Stop::Lost) => return false,
            }
        }
        true
    }
}
