//! The last known stacks of old requests, in records that a request holds only from its first sample on.

use std::{ops::Range, sync::LazyLock};

use super::{Holds, PAGE_WORDS, WORD, read_filled};
use crate::{
    sys::{images, memory::Block},
    util::sync::Mutex,
};

pub(super) const STACK_WORDS: usize = 32;

/// Only the program's own frames can be symbolized, so only they are kept, as offsets into its code.
static PROGRAM: LazyLock<Range<usize>> =
    LazyLock::new(|| images::loaded().into_iter().next().unwrap_or_default().code);

struct Records {
    /// A record's number is its place here, from 1.
    all: Vec<Block>,
    unused: Vec<u16>,
}

static RECORDS: Mutex<Records> = Mutex::new(Records { all: Vec::new(), unused: Vec::new() });

/// Writes the innermost frames to the record of that `number`, or to a new one if it is zero. Returns
/// the record's number, which is zero if there is no recorder or it is full.
pub(super) fn write(number: u16, stack: &[usize]) -> u16 {
    let mut records = RECORDS.lock();
    let Some(number) = Some(number).filter(|number| *number != 0).or_else(|| records.take()) else {
        return 0;
    };
    let block = &mut records.all[usize::from(number) - 1];
    block.publish(0);
    let own = stack.iter().filter(|address| PROGRAM.contains(address));
    let mut len = 0;
    for (room, address) in block.body_mut().as_chunks_mut().0.iter_mut().zip(own) {
        *room = ((address - PROGRAM.start) as u32).to_le_bytes();
        len += room.len();
    }
    block.publish(len as u64);
    number
}

#[cold]
pub(super) fn release(number: u16) {
    RECORDS.lock().unused.push(number);
}

impl Records {
    fn take(&mut self) -> Option<u16> {
        if self.unused.is_empty() && self.all.len() + PAGE_WORDS / STACK_WORDS <= u16::MAX.into() {
            for words in super::page(Holds::Stacks)?.rchunks_exact_mut(STACK_WORDS) {
                self.all.push(Block::over(words));
                self.unused.push(self.all.len() as u16);
            }
        }
        self.unused.pop()
    }
}

/// The stacks in a page, in the order of their numbers. The program's code began at `start`.
pub(super) fn read_page(page: &[u8], start: usize) -> impl Iterator<Item = Vec<usize>> {
    page.rchunks_exact(STACK_WORDS * WORD).map(move |record| {
        let offsets = read_filled(record).as_chunks().0.iter();
        offsets.map(|offset| start.wrapping_add(u32::from_le_bytes(*offset) as usize)).collect()
    })
}
