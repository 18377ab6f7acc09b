//! The recorder's first page: who the worker is, how it was when last seen, and how it crashed.

use std::{
    fmt::Write,
    ops::Range,
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, SystemTime},
};

use super::{LAYOUT, RECORDER, WORD, fill, read_block, read_filled};
use crate::{
    sys::{
        images::{self, Image},
        memory::{self, Block},
        snapshot::ThreadId,
    },
    util::{clock, sync::Mutex},
};

pub(super) const MAGIC: u64 = u64::from_be_bytes(*b"lastwrd\0") | LAYOUT as u64;

// The single words, by their place. The rest of the first `FIELDS` are zero, and free for additions.
const CLOCK_OFFSET: usize = 1;
pub(super) const LAST_SEEN: usize = 2;
const PID: usize = 3;
pub(super) const INDEX: usize = 4;
const RESIDENT: usize = 5;
pub(super) const NEAR_LIMIT: usize = 6;
const CGROUP: usize = 7;
const OOM_KILLS: usize = 8;
const FIELDS: usize = 32;

// The blocks, in words. The resource takes the rest of the page.
pub(super) const PANIC: Range<usize> = FIELDS..FIELDS + 256;
pub(super) const CRASH: Range<usize> = PANIC.end..PANIC.end + 272;
const IMAGES: Range<usize> = CRASH.end..CRASH.end + 2048;
pub(super) const RESOURCE: usize = IMAGES.end;

#[derive(Debug)]
pub(super) struct Header {
    /// Relaxed: they are read only after this process is gone.
    fields: Vec<&'static AtomicU64>,
    panic: Mutex<Block>,
    crash: Mutex<Block>,
}

impl Header {
    /// Also returns the block for the resource.
    pub(super) fn write(page: &'static mut [u64], index: usize) -> (Self, Block) {
        let (fields, rest) = page.split_at_mut(FIELDS);
        let (panic, rest) = rest.split_at_mut(PANIC.len());
        let (crash, rest) = rest.split_at_mut(CRASH.len());
        let (images, resource) = rest.split_at_mut(IMAGES.len());
        fields[0] = MAGIC;
        fields[PID] = std::process::id().into();
        fields[INDEX] = index as u64;
        let mut images = Block::over(images);
        let text = list_images();
        let fits = text.floor_char_boundary(images.body().len());
        fill(&mut images, &text.as_bytes()[..fits]);
        let header = Self {
            fields: fields.iter_mut().map(memory::share).collect(),
            panic: Mutex::new(Block::over(panic)),
            crash: Mutex::new(Block::over(crash)),
        };
        (header, Block::over(resource))
    }
}

fn set(field: usize, value: u64) {
    if let Some(recorder) = RECORDER.get() {
        recorder.header.fields[field].store(value, Ordering::Relaxed);
    }
}

/// Says that the worker is alive, and ties its clock to the wall clock. The two drift, so this is repeated.
pub(crate) fn set_clock() {
    let now = clock::now();
    set(CLOCK_OFFSET, clock::unix_now().wrapping_sub(now));
    set(LAST_SEEN, now);
}

/// The worker's memory, and its container's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct MemoryUse {
    /// In bytes; zero if unknown.
    pub(crate) resident: u64,
    pub(crate) near_limit: bool,
    /// The inode of the memory cgroup, and how many of its processes the kernel had killed.
    pub(crate) cgroup: u64,
    pub(crate) oom_kills: u64,
}

pub(crate) fn set_memory(memory: MemoryUse) {
    set(RESIDENT, memory.resident);
    set(NEAR_LIMIT, memory.near_limit.into());
    set(OOM_KILLS, memory.oom_kills);
    set(CGROUP, memory.cgroup);
}

/// Records the latest panic and its time, in case the process aborts over it. An empty string clears it.
pub(crate) fn set_panic(text: &str) {
    if let Some(recorder) = RECORDER.get() {
        write_panic(&mut recorder.header.panic.lock(), text);
    }
}

fn write_panic(block: &mut Block, text: &str) {
    // Rust aborts over a panic that cannot unwind by raising one of these, whose place is in its own library.
    const CONSEQUENCES: [&str; 2] =
        ["panic in a destructor during cleanup", "panic in a function that cannot unwind"];
    if CONSEQUENCES.iter().any(|message| text.starts_with(message)) {
        return;
    }
    let mut content = [&clock::now().to_ne_bytes(), text.as_bytes()].concat();
    content.truncate(block.body().len());
    fill(block, &content);
}

/// Records a crash. Does not allocate, because the thread that crashed may hold the allocator's lock.
pub(super) fn set_crash(signal: i32, thread: ThreadId, stack: &[usize]) {
    let Some(recorder) = RECORDER.get() else { return };
    let mut block = recorder.header.crash.lock();
    block.publish(0);
    let facts = [clock::now(), signal as u64, thread.as_u32().into()];
    let words = facts.into_iter().chain(stack.iter().map(|address| *address as u64));
    let mut len = 0;
    for (room, word) in block.body_mut().as_chunks_mut().0.iter_mut().zip(words) {
        *room = word.to_ne_bytes();
        len += WORD;
    }
    block.publish(len as u64);
}

/// A line for each image. The program's has an identity even if the linker gave it no build id.
fn list_images() -> String {
    let mut text = String::new();
    for (place, mut image) in images::loaded().into_iter().enumerate() {
        if place == 0 && image.build_id.is_empty() {
            image.build_id =
                crate::sys::running_image().and_then(|path| images::identity(&path)).unwrap_or_default();
        }
        let _ = write!(text, "{:x}", image.bias);
        for range in [image.code, image.eh_frame_hdr, image.eh_frame] {
            let _ = write!(text, " {:x} {:x}", range.start, range.end);
        }
        let _ = writeln!(text, " {} {}", image.build_id, image.name.escape_debug());
    }
    text
}

fn parse_image(line: &str) -> Option<Image> {
    let mut fields = line.strip_suffix('\n')?.splitn(9, ' ');
    let mut number = || usize::from_str_radix(fields.next()?, 16).ok();
    Some(Image {
        bias: number()?,
        code: number()?..number()?,
        eh_frame_hdr: number()?..number()?,
        eh_frame: number()?..number()?,
        build_id: fields.next()?.to_owned(),
        name: fields.next()?.to_owned(),
    })
}

/// The header of a worker that is gone. Its times are on the worker's own clock.
#[derive(Debug, Default)]
pub(super) struct StoredHeader {
    clock_offset: u64,
    pub(super) last_seen: u64,
    pub(super) pid: u64,
    pub(super) index: usize,
    pub(super) memory: MemoryUse,
    pub(super) panic: Option<(u64, String)>,
    pub(super) crash: Option<Crash>,
    pub(super) images: Vec<Image>,
    pub(super) resource: Vec<u8>,
}

#[derive(Debug)]
pub(super) struct Crash {
    pub(super) at: u64,
    pub(super) signal: i32,
    pub(super) thread: u32,
    pub(super) stack: Vec<usize>,
}

impl StoredHeader {
    /// `page` is a whole page of any bytes. One that no worker has written gives an empty header.
    pub(super) fn read(page: &[u8]) -> Result<Self, String> {
        let field = |place: usize| read_block(&page[place * WORD..]).0;
        let block = |words: Range<usize>| read_filled(&page[words.start * WORD..words.end * WORD]);
        match field(0) {
            MAGIC => {}
            0 => return Ok(Self::default()),
            magic if magic >> 8 == MAGIC >> 8 => {
                return Err(format!(
                    "its layout has version {}, and this program reads {LAYOUT}",
                    magic as u8
                ));
            }
            _ => return Err("it is damaged, or not a recorder".to_owned()),
        }
        let (panicked_at, panic) = read_block(block(PANIC));
        let crash: Vec<_> = block(CRASH).as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect();
        Ok(Self {
            clock_offset: field(CLOCK_OFFSET),
            last_seen: field(LAST_SEEN),
            pid: field(PID),
            index: field(INDEX) as usize,
            memory: MemoryUse {
                resident: field(RESIDENT),
                near_limit: field(NEAR_LIMIT) != 0,
                cgroup: field(CGROUP),
                oom_kills: field(OOM_KILLS),
            },
            panic: (!panic.is_empty()).then(|| (panicked_at, String::from_utf8_lossy(panic).into_owned())),
            crash: crash.split_first_chunk().map(|(&[at, signal, thread], stack)| Crash {
                at,
                signal: signal as i32,
                thread: thread as u32,
                stack: stack.iter().map(|address| *address as usize).collect(),
            }),
            images: String::from_utf8_lossy(block(IMAGES))
                .split_inclusive('\n')
                .map_while(parse_image)
                .collect(),
            resource: read_filled(&page[RESOURCE * WORD..]).to_vec(),
        })
    }

    pub(super) fn wall_time(&self, time: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(time.wrapping_add(self.clock_offset))
    }
}

#[cfg(all(test, feature = "otel"))]
mod tests {
    use super::*;

    #[test]
    fn a_panic_that_cannot_unwind_keeps_its_own_message_and_place() {
        let (mut block, cause) = (Block::on_heap(256), "rollback failed (at src/db.rs:7:9)");
        for text in [
            "an earlier one (at src/main.rs:3:5)",
            cause,
            "panic in a destructor during cleanup (at library/core/src/panicking.rs:233:5)",
            "panic in a function that cannot unwind (at library/core/src/panicking.rs:225:5)",
        ] {
            write_panic(&mut block, text);
        }
        assert_eq!(&block.body()[WORD..block.head() as usize], cause.as_bytes());
    }
}
