//! The last known stacks of old requests, in records that a request holds only from its first sample on.

use std::{ops::Range, sync::LazyLock};

use super::{Holds, WORD, read_filled};
use crate::{
    sys::{images, memory::Block},
    util::sync::Mutex,
};

pub(super) const STACK_WORDS: usize = 32;

/// Only the program's own frames can be symbolized, so only they are kept, as offsets into its code.
static PROGRAM: LazyLock<Range<usize>> =
    LazyLock::new(|| images::loaded().into_iter().next().unwrap_or_default().code);

struct Unused {
    records: Vec<StackRecord>,
    made: u16,
}

static UNUSED: Mutex<Unused> = Mutex::new(Unused { records: Vec::new(), made: 0 });

#[derive(Debug)]
pub(super) struct StackRecord {
    /// Its place among all stack records, from 1.
    number: u16,
    block: Block,
}

impl StackRecord {
    /// `None` if there is no recorder, or it is full.
    pub(super) fn take() -> Option<Self> {
        let mut unused = UNUSED.lock();
        if unused.records.is_empty() && unused.made < u16::MAX {
            for words in super::page(Holds::Stacks)?.rchunks_exact_mut(STACK_WORDS) {
                let Some(number) = unused.made.checked_add(1) else { break };
                unused.made = number;
                unused.records.push(Self { number, block: Block::over(words) });
            }
        }
        unused.records.pop()
    }

    pub(super) fn release(self) {
        UNUSED.lock().records.push(self);
    }

    pub(super) fn number(&self) -> u16 {
        self.number
    }

    /// Keeps as many of the innermost frames as fit.
    pub(super) fn write(&mut self, stack: &[usize]) {
        self.block.publish(0);
        let own = stack.iter().filter(|address| PROGRAM.contains(address));
        let mut len = 0;
        for (room, address) in self.block.body_mut().as_chunks_mut().0.iter_mut().zip(own) {
            *room = ((address - PROGRAM.start) as u32).to_le_bytes();
            len += room.len();
        }
        self.block.publish(len as u64);
    }
}

/// The stacks in a page, in the order of their numbers. The program's code began at `start`.
pub(super) fn read_page(page: &[u8], start: usize) -> impl Iterator<Item = Vec<usize>> {
    page.rchunks_exact(STACK_WORDS * WORD).map(move |record| {
        let offsets = read_filled(record).as_chunks().0.iter();
        offsets.map(|offset| start.wrapping_add(u32::from_le_bytes(*offset) as usize)).collect()
    })
}
