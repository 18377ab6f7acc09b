//! Shared memory in which a worker keeps what would die with it. docs/recorder.md has the format.
//!
//! The memory is a row of pages. The first is the header. Each later page starts with a word that
//! says what it holds: requests in flight, their stacks, open spans or finished spans. Every item is a
//! [`Block`], whose head is published after its body. Without a recorder, requests and finished spans
//! live on the heap.

#[cfg(unix)]
pub(crate) mod folder;
mod header;
pub(crate) mod recovery;
pub(crate) mod requests;
#[cfg(feature = "otel")]
pub(crate) mod spans;
mod stacks;
#[cfg(all(test, feature = "otel"))]
pub(crate) mod tests;

use std::{fs::File, io, slice::ChunksExactMut, sync::OnceLock};

use self::header::Header;
pub(crate) use self::header::{MemoryUse, set_clock, set_memory, set_panic};
use crate::{
    sys::{
        memory::{self, Block},
        snapshot::Crashes,
    },
    util::{log, sync, sync::Mutex},
};

const WORD: usize = size_of::<u64>();
const PAGE_WORDS: usize = 8192;
const PAGE: usize = PAGE_WORDS * WORD;

/// The version of the format. It goes up with any change that an older reader would misread.
pub(crate) const LAYOUT: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "otel"), allow(dead_code))]
enum Holds {
    Requests = 1,
    Cells = 2,
    Spans = 3,
    Stacks = 4,
}

#[derive(Debug)]
struct Recorder {
    header: Header,
    #[cfg_attr(not(feature = "otel"), allow(dead_code))]
    resource: Mutex<Block>,
    pages: Mutex<Pages>,
}

#[derive(Debug)]
struct Pages {
    /// Open for as long as the process lives, which also keeps its lock.
    file: File,
    used: usize,
    unused: ChunksExactMut<'static, u64>,
    /// How many more each kind may take, so that none can crowd out another.
    left: [usize; 4],
}

static RECORDER: OnceLock<Recorder> = OnceLock::new();

/// Makes an empty file into an unused recorder of `size` bytes, of which only the header takes up space.
pub(crate) fn prepare(file: &File, size: u64) -> io::Result<()> {
    memory::set_len(file, size)?;
    memory::reserve(file, 0, PAGE)
}

/// Records into a file from [`prepare`] from now on, as the worker of that `index`.
pub(crate) fn install(file: File, index: usize) -> io::Result<()> {
    let mut unused = memory::map(&file)?.chunks_exact_mut(PAGE_WORDS);
    let (header, resource) = Header::write(unused.next().ok_or(io::ErrorKind::UnexpectedEof)?, index);
    let (quarter, sixth) = (unused.len() / 4, unused.len() / 6);
    let left = [quarter, quarter, unused.len() - 2 * quarter - sixth, sixth];
    let pages = Mutex::new(Pages { file, used: 1, unused, left });
    let _ = RECORDER.set(Recorder { header, resource: Mutex::new(resource), pages });
    set_clock();
    if let Some(mut crashes) = Crashes::watch() {
        sync::spawn("crashes", move || {
            loop {
                crashes.next(header::set_crash)
            }
        });
    }
    Ok(())
}

pub(crate) fn is_on() -> bool {
    RECORDER.get().is_some()
}

/// A shared page, without its first word.
fn page(holds: Holds) -> Option<&'static mut [u64]> {
    let mut pages = RECORDER.get()?.pages.lock();
    let left = &mut pages.left[holds as usize - 1];
    *left = left.checked_sub(1)?;
    if let Err(error) = memory::reserve(&pages.file, pages.used * PAGE, PAGE) {
        pages.left = [0; 4];
        drop(pages);
        log::warn(format!(
            "the recorder cannot grow, so a death may leave some requests without notes: {error}"
        ));
        return None;
    }
    pages.used += 1;
    let (first, rest) = pages.unused.next()?.split_first_mut()?;
    *first = holds as u64;
    Some(rest)
}

/// Makes `bytes` the block's content, with their length as its head, if they fit.
fn fill(block: &mut Block, bytes: &[u8]) {
    block.publish(0);
    if let Some(room) = block.body_mut().get_mut(..bytes.len()) {
        room.copy_from_slice(bytes);
        block.publish(bytes.len() as u64);
    }
}

/// A block's head and body, from bytes that may be anything.
fn read_block(bytes: &[u8]) -> (u64, &[u8]) {
    bytes.split_first_chunk().map_or((0, &[]), |(head, body)| (u64::from_ne_bytes(*head), body))
}

/// The content of a block whose head is its length.
fn read_filled(bytes: &[u8]) -> &[u8] {
    let (len, body) = read_block(bytes);
    usize::try_from(len).ok().and_then(|len| body.get(..len)).unwrap_or_default()
}
