//! Memory shared with the supervisor, in which a worker keeps what would die with it.
//!
//! The memory is a row of pages. The first is the header. Each later page starts with a word that
//! says what it holds: cards (requests in flight), cells (open spans) or finished spans. Every item
//! is a [`Block`], whose head is published after its body. Without a supervisor there is no shared
//! memory, and the same items live on the heap.

#[cfg(feature = "supervisor")]
pub(crate) mod recovery;
pub(crate) mod requests;
#[cfg(feature = "otel")]
pub(crate) mod spans;
#[cfg(all(test, feature = "supervisor", feature = "otel"))]
pub(crate) mod tests;

use std::{
    slice::ChunksExactMut,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering},
    },
};

use crate::{
    sys::memory::Block,
    util::{clock, sync::Mutex},
};

const WORD: usize = size_of::<u64>();
const PAGE_WORDS: usize = 8192;

/// The version of this layout. It goes up with any change to it.
#[cfg(feature = "supervisor")]
pub(crate) const LAYOUT: u8 = 1;
/// The header's first word.
#[cfg(feature = "supervisor")]
const MAGIC: u64 = u64::from_be_bytes(*b"lastwrd\0") | LAYOUT as u64;
/// After it come the clock offset, a block for a panic's time and text, and a block for the resource.
#[cfg(feature = "supervisor")]
const PANIC_WORDS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Holds {
    Cards = 1,
    #[cfg(feature = "otel")]
    Cells = 2,
    #[cfg(feature = "otel")]
    Spans = 3,
}

#[derive(Debug)]
struct Recorder {
    /// Unix time less the worker's own clock.
    clock_offset: &'static AtomicU64,
    panic: Mutex<Block>,
    #[cfg_attr(not(feature = "otel"), allow(dead_code))]
    resource: Mutex<Block>,
    pages: Mutex<Pages>,
}

#[derive(Debug)]
struct Pages {
    unused: ChunksExactMut<'static, u64>,
    /// How many more each kind may take, so that none can crowd out another.
    left: [usize; 3],
}

static RECORDER: OnceLock<Recorder> = OnceLock::new();

/// Records into `memory` from now on.
#[cfg(feature = "supervisor")]
pub(crate) fn install(memory: &'static mut [u64]) {
    let mut unused = memory.chunks_exact_mut(PAGE_WORDS);
    let Some([magic, clock_offset, rest @ ..]) = unused.next() else { return };
    let (panic, resource) = rest.split_at_mut(PANIC_WORDS);
    *magic = MAGIC;
    let quarter = unused.len() / 4;
    let _ = RECORDER.set(Recorder {
        clock_offset: crate::sys::memory::share(clock_offset),
        panic: Mutex::new(Block::over(panic)),
        resource: Mutex::new(Block::over(resource)),
        pages: Mutex::new(Pages { left: [quarter, quarter, unused.len() - 2 * quarter], unused }),
    });
    set_clock();
}

/// A shared page, without its first word.
fn page(holds: Holds) -> Option<&'static mut [u64]> {
    let mut pages = RECORDER.get()?.pages.lock();
    let left = &mut pages.left[holds as usize - 1];
    *left = left.checked_sub(1)?;
    let (first, rest) = pages.unused.next()?.split_first_mut()?;
    *first = holds as u64;
    Some(rest)
}

/// Ties the times on the cards to the wall clock. The two drift, so this is repeated.
pub(crate) fn set_clock() {
    if let Some(recorder) = RECORDER.get() {
        // Relaxed: read only after this process is gone.
        recorder.clock_offset.store(clock::unix_now().wrapping_sub(clock::now()), Ordering::Relaxed);
    }
}

/// Records the latest panic and its time, in case the process aborts over it. No text takes it back.
pub(crate) fn set_panic(text: &str) {
    if let Some(recorder) = RECORDER.get() {
        let mut block = recorder.panic.lock();
        let mut content = [&clock::now().to_ne_bytes(), text.as_bytes()].concat();
        content.truncate(block.body().len());
        fill(&mut block, &content);
    }
}

/// Makes `bytes` the block's content, with their length as its head, if they fit.
fn fill(block: &mut Block, bytes: &[u8]) {
    if let Some(room) = block.body_mut().get_mut(..bytes.len()) {
        room.copy_from_slice(bytes);
        block.publish(bytes.len() as u64);
    }
}
