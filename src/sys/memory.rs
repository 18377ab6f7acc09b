//! Memory that another process can read after this one has died in the middle of a write.

use std::{
    fs::File,
    io,
    ptr::{self, NonNull},
    slice,
    sync::atomic::{self, AtomicU64, Ordering},
};

const WORD: usize = size_of::<u64>();

/// Sole ownership of a head word and the bytes after it.
///
/// A writer fills the body and then publishes the head, so the head never describes unwritten bytes.
#[derive(Debug)]
pub(crate) struct Block {
    start: NonNull<u64>,
    /// The head included, so at least 1.
    words: u32,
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
    pub(crate) fn over(words: &'static mut [u64]) -> Self {
        assert!(!words.is_empty(), "a block needs room for its head");
        let len = words.len().try_into().expect("a block is smaller than 32 GB");
        Self { words: len, start: NonNull::from(words).cast(), on_heap: false }
    }

    #[cfg(feature = "otel")]
    pub(crate) fn is_on_heap(&self) -> bool {
        self.on_heap
    }

    #[inline]
    pub(crate) fn head(&self) -> u64 {
        // SAFETY: the first word is ours and initialised, and `&self` excludes writers.
        unsafe { self.start.read() }
    }

    #[inline]
    pub(crate) fn publish(&mut self, head: u64) {
        // SAFETY: the first word is ours, aligned, and `&mut self` excludes any other access.
        let word = unsafe { AtomicU64::from_ptr(self.start.as_ptr()) };
        // Release: earlier writes to the body may not move below this store.
        word.store(head, Ordering::Release);
        // Nor may later ones move above it. A process dies between instructions, so only the compiler matters.
        atomic::compiler_fence(Ordering::SeqCst);
    }

    #[inline]
    pub(crate) fn body(&self) -> &[u8] {
        // SAFETY: the words after the head are ours and initialised, and `&self` excludes writers.
        unsafe { slice::from_raw_parts(self.start.add(1).cast().as_ptr(), (self.words as usize - 1) * WORD) }
    }

    #[inline]
    pub(crate) fn body_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `body`, and `&mut self` excludes readers.
        unsafe {
            slice::from_raw_parts_mut(self.start.add(1).cast().as_ptr(), (self.words as usize - 1) * WORD)
        }
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        if self.on_heap {
            // SAFETY: `on_heap` leaked exactly this box, and nothing else refers to it.
            drop(unsafe {
                Box::from_raw(ptr::slice_from_raw_parts_mut(self.start.as_ptr(), self.words as usize))
            });
        }
    }
}

/// Lets threads share a word that one of them owned.
pub(crate) fn share(word: &'static mut u64) -> &'static AtomicU64 {
    let word = ptr::from_mut(word);
    assert!(word.cast::<AtomicU64>().is_aligned());
    // SAFETY: aligned as just checked, valid for ever, and the only reference is given up.
    unsafe { AtomicU64::from_ptr(word) }
}

/// An empty file that has no name in the file system, and can be handed to another process.
#[cfg(feature = "supervisor")]
pub(crate) fn anonymous_file() -> io::Result<File> {
    cfg_select! {
        target_os = "linux" => { Ok(rustix::fs::memfd_create("lastwords", rustix::fs::MemfdFlags::CLOEXEC)?.into()) }
        _ => { Err(io::Error::new(io::ErrorKind::Unsupported, "the recorder needs Linux")) }
    }
}

/// Like [`File::set_len`], with an error where the kernel would end the process with SIGXFSZ.
pub(crate) fn set_len(file: &File, bytes: u64) -> io::Result<()> {
    #[cfg(unix)]
    if let Some(limit) = rustix::process::getrlimit(rustix::process::Resource::Fsize).current
        && limit < bytes
    {
        let text = format!("recorder_size is {bytes} bytes, and RLIMIT_FSIZE (ulimit -f) allows {limit}");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, text));
    }
    file.set_len(bytes)
}

/// Gives a hole in `file` its space. Touching the mapping instead would raise SIGBUS if the disk were full.
pub(crate) fn reserve(file: &File, offset: usize, bytes: usize) -> io::Result<()> {
    cfg_select! {
        unix => { std::os::unix::fs::FileExt::write_all_at(file, &vec![0; bytes], offset as u64) }
        _ => { Err(io::ErrorKind::Unsupported.into()) }
    }
}

/// Maps a recorder's file for the rest of the process's life.
pub(crate) fn map(file: &File) -> io::Result<&'static mut [u64]> {
    cfg_select! {
        unix => {
            // SAFETY: the file has no name, or is private to this user and locked. Nobody else writes or
            // resizes it, and a reader in another process trusts nothing that it finds.
            let mapping = unsafe { memmap2::MmapMut::map_mut(file)? };
            let bytes = &mut Box::leak(Box::new(mapping))[..];
            // SAFETY: every bit pattern is a `u64`. A mapping starts on a page, so nothing is cut from its front.
            Ok(unsafe { bytes.align_to_mut() }.1)
        }
        _ => { Err(io::ErrorKind::Unsupported.into()) }
    }
}

#[cfg(all(test, feature = "otel"))]
mod tests {
    use super::*;

    #[test]
    fn head_and_body_of_a_block_do_not_overlap() {
        let mut block = Block::on_heap(9);
        assert_eq!((block.head(), block.body()), (0, &[0; 16][..]));

        block.body_mut().fill(0xff);
        assert_eq!(block.head(), 0);
        block.publish(7);
        assert_eq!((block.head(), block.body()), (7, &[0xff; 16][..]));
    }
}
