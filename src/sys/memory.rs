//! Memory that another process can read after this one has died in the middle of a write.

use std::{
    ptr::{self, NonNull},
    slice,
    sync::atomic::{AtomicU64, Ordering},
};

const WORD: usize = size_of::<u64>();

/// Sole ownership of a head word and the bytes after it.
///
/// A writer fills the body and then publishes the head, so the head never describes unwritten bytes.
#[derive(Debug)]
pub(crate) struct Block {
    start: NonNull<u64>,
    /// The head included, so at least 1.
    words: usize,
    on_heap: bool,
}

// SAFETY: a block is the only way to its memory, like a `Box<[u64]>`.
unsafe impl Send for Block {}

impl Block {
    /// A zeroed block with a body of at least `bytes`.
    #[cfg(feature = "otel")]
    pub(crate) fn on_heap(bytes: usize) -> Self {
        let words = Box::leak(vec![0; 1 + bytes.div_ceil(WORD)].into_boxed_slice());
        let mut block = Self::over(words);
        block.on_heap = true;
        block
    }

    /// A block over memory that is never freed.
    #[cfg(any(feature = "otel", feature = "supervisor"))]
    pub(crate) fn over(words: &'static mut [u64]) -> Self {
        assert!(!words.is_empty(), "a block needs room for its head");
        Self { words: words.len(), start: NonNull::from(words).cast(), on_heap: false }
    }

    #[cfg(feature = "otel")]
    pub(crate) fn is_on_heap(&self) -> bool {
        self.on_heap
    }

    #[inline]
    pub(crate) fn publish(&mut self, head: u64) {
        // SAFETY: the first word is ours, aligned, and `&mut self` excludes any other access.
        let word = unsafe { AtomicU64::from_ptr(self.start.as_ptr()) };
        // Release: the writes to the body may not move below this store.
        word.store(head, Ordering::Release);
    }

    #[inline]
    pub(crate) fn body(&self) -> &[u8] {
        // SAFETY: the words after the head are ours and initialised, and `&self` excludes writers.
        unsafe { slice::from_raw_parts(self.start.add(1).cast().as_ptr(), (self.words - 1) * WORD) }
    }

    #[inline]
    pub(crate) fn body_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `body`, and `&mut self` excludes readers.
        unsafe { slice::from_raw_parts_mut(self.start.add(1).cast().as_ptr(), (self.words - 1) * WORD) }
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        if self.on_heap {
            // SAFETY: `on_heap` leaked exactly this box, and nothing else refers to it.
            drop(unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(self.start.as_ptr(), self.words)) });
        }
    }
}

/// A [`Block`] of `WORDS` words, the head included, that is never freed. It takes one pointer.
#[derive(Debug)]
pub(crate) struct FixedBlock<const WORDS: usize>(NonNull<u64>);

// SAFETY: as for `Block`.
unsafe impl<const WORDS: usize> Send for FixedBlock<WORDS> {}

impl<const WORDS: usize> FixedBlock<WORDS> {
    pub(crate) fn over(words: &'static mut [u64; WORDS]) -> Self {
        const { assert!(WORDS > 0, "a block needs room for its head") };
        Self(NonNull::from(words).cast())
    }

    #[inline]
    pub(crate) fn head(&self) -> u64 {
        // SAFETY: the first word is ours and initialised, and `&self` excludes writers.
        unsafe { self.0.read() }
    }

    #[inline]
    pub(crate) fn publish(&mut self, head: u64) {
        Block { start: self.0, words: WORDS, on_heap: false }.publish(head);
    }

    pub(crate) fn body(&self) -> &[u8] {
        // SAFETY: as in `Block::body`.
        unsafe { slice::from_raw_parts(self.0.add(1).cast().as_ptr(), (WORDS - 1) * WORD) }
    }

    #[inline]
    pub(crate) fn body_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `Block::body_mut`.
        unsafe { slice::from_raw_parts_mut(self.0.add(1).cast().as_ptr(), (WORDS - 1) * WORD) }
    }
}

/// Lets threads share a word that one of them owned.
pub(crate) fn share(word: &'static mut u64) -> &'static AtomicU64 {
    let word = ptr::from_mut(word);
    assert!(word.cast::<AtomicU64>().is_aligned());
    // SAFETY: aligned as just checked, valid for ever, and the only reference is given up.
    unsafe { AtomicU64::from_ptr(word) }
}

/// Makes zeroed memory that has no name in the file system and can be handed to another process.
#[cfg(all(feature = "supervisor", target_os = "linux"))]
pub(crate) fn create(bytes: u64) -> std::io::Result<std::fs::File> {
    let file = std::fs::File::from(rustix::fs::memfd_create("lastwords", rustix::fs::MemfdFlags::CLOEXEC)?);
    file.set_len(bytes)?;
    Ok(file)
}

#[cfg(all(feature = "supervisor", not(target_os = "linux")))]
pub(crate) fn create(_bytes: u64) -> std::io::Result<std::fs::File> {
    Err(std::io::Error::new(std::io::ErrorKind::Unsupported, "the recorder needs Linux"))
}

/// Maps memory from [`create`] for the rest of the process's life.
#[cfg(feature = "supervisor")]
pub(crate) fn map(file: std::fs::File) -> std::io::Result<&'static mut [u64]> {
    // SAFETY: the file has no name. Its only other holder is the supervisor, which neither writes
    // nor resizes it, and reads it only once this process is gone.
    let mapping = unsafe { memmap2::MmapMut::map_mut(&file)? };
    let bytes = &mut Box::leak(Box::new(mapping))[..];
    // SAFETY: every bit pattern is a `u64`. A mapping starts on a page, so nothing is cut from its front.
    Ok(unsafe { bytes.align_to_mut() }.1)
}
