//! Addresses into functions, files and lines.

use std::{collections::HashMap, ops::Range, path::PathBuf};

use addr2line::Loader;
use findshlibs::{IterationControl, Segment, SharedLibrary, TargetSharedLibrary};

use super::select::LAYER;
use crate::{note::Frame, sys};

/// A loaded program or library.
struct Image {
    addresses: Range<usize>,
    bias: usize,
    /// Its file name and build id, for an address that has no symbol.
    label: String,
    /// Only the program's debug information is read. Libraries have little, and libc's is huge.
    loader: Option<Loader>,
}

/// Symbolizes from the running image, and remembers what it found.
pub(super) struct Index {
    images: Vec<Image>,
    known: HashMap<usize, Vec<Frame>>,
}

impl Index {
    /// Reads nothing from disk, and so gives only build ids and offsets.
    pub(super) fn bare() -> Self {
        Self { images: images(), known: HashMap::new() }
    }

    pub(super) fn load() -> Self {
        let mut index = Self::bare();
        // Not inside `images`, which holds the lock that every thread needs in order to unwind.
        if let Some(program) = index.images.first_mut() {
            program.loader = sys::running_image().ok().and_then(|path| Loader::new(path).ok());
        }
        index
    }

    /// The frames of a stack out to the layer's, inlined ones included, innermost first.
    pub(super) fn frames(&mut self, stack: &[usize]) -> Vec<Frame> {
        let mut frames = Vec::new();
        for &address in stack {
            let found = self.known.entry(address).or_insert_with(|| look_up(&self.images, address));
            frames.extend_from_slice(found);
            // What called the layer is never shown, and is most of what there is to read.
            if found.iter().any(|frame| frame.function.contains(LAYER)) {
                break;
            }
        }
        frames
    }
}

/// Whether the program has line tables. Reads only its section headers.
pub(super) fn has_line_tables() -> bool {
    use object::Object;

    let Ok(file) = sys::running_image().and_then(std::fs::File::open) else { return false };
    let sections = object::ReadCache::new(file);
    let elsewhere = |image: &object::File<'_, _>| !matches!(image.format(), object::BinaryFormat::Elf);
    object::File::parse(&sections).is_ok_and(|image| image.has_debug_symbols() || elsewhere(&image))
}

fn images() -> Vec<Image> {
    let mut found = Vec::new();
    TargetSharedLibrary::each(|library| {
        let ranges = library.segments().filter(Segment::is_load).map(|segment| {
            let start = segment.actual_virtual_memory_address(library).0;
            start..start + segment.len()
        });
        let name = PathBuf::from(library.name()).file_name().unwrap_or_default().display().to_string();
        found.push(Image {
            addresses: ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default(),
            bias: library.virtual_memory_bias().0,
            label: library.id().map_or_else(|| name.clone(), |id| format!("{name}[{id}]")),
            loader: None,
        });
        IterationControl::Continue
    });
    found
}

fn look_up(images: &[Image], address: usize) -> Vec<Frame> {
    let Some(image) = images.iter().find(|image| image.addresses.contains(&address)) else {
        return Vec::new();
    };
    let offset = address.wrapping_sub(image.bias) as u64;
    let symbol = || {
        let name = image.loader.as_ref().and_then(|loader| loader.find_symbol(offset));
        name.map_or_else(
            || format!("{}+{offset:#x}", image.label),
            |name| addr2line::demangle_auto(name.into(), None).into_owned(),
        )
    };
    let mut frames = Vec::new();
    if let Some(mut inlined) = image.loader.as_ref().and_then(|loader| loader.find_frames(offset).ok()) {
        while let Ok(Some(frame)) = inlined.next() {
            let function = frame.function.as_ref().and_then(|name| name.demangle().ok());
            frames.push(Frame {
                function: function.map_or_else(symbol, Into::into),
                file: frame.location.as_ref().and_then(|at| at.file).map(Into::into),
                line: frame.location.and_then(|at| at.line),
                application: false,
            });
        }
    }
    if frames.is_empty() {
        frames.push(Frame { function: symbol(), ..Frame::default() });
    }
    frames
}
