//! Addresses into functions, files and lines.

use std::collections::HashMap;

use addr2line::Loader;

use super::select::LAYER;
use crate::{
    note::Frame,
    sys,
    sys::images::{self, Image},
};

/// Symbolizes from the running image, and remembers what it found.
pub(super) struct Index {
    images: Vec<Image>,
    /// Only the program's debug information is read. Libraries have little, and libc's is huge.
    loader: Option<Loader>,
    known: HashMap<usize, Vec<Frame>>,
}

impl Index {
    /// Reads nothing from disk, and so gives only build ids and offsets.
    pub(super) fn bare() -> Self {
        Self { images: images::loaded(), loader: None, known: HashMap::new() }
    }

    pub(super) fn load() -> Self {
        Self { loader: sys::running_image().ok().and_then(|path| Loader::new(path).ok()), ..Self::bare() }
    }

    /// The frames of a stack out to the layer's, inlined ones included, innermost first.
    pub(super) fn frames(&mut self, stack: &[usize]) -> Vec<Frame> {
        let mut frames = Vec::new();
        for &address in stack {
            let found = self
                .known
                .entry(address)
                .or_insert_with(|| look_up(&self.images, self.loader.as_ref(), address));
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

fn look_up(images: &[Image], loader: Option<&Loader>, address: usize) -> Vec<Frame> {
    let Some(image) = images.iter().find(|image| image.code.contains(&address)) else {
        return Vec::new();
    };
    let loader = loader.filter(|_| images.first() == Some(image));
    let offset = address.wrapping_sub(image.bias) as u64;
    let symbol = || {
        let name = loader.and_then(|loader| loader.find_symbol(offset));
        name.map_or_else(
            || format!("{}[{}]+{offset:#x}", image.name, image.build_id),
            |name| addr2line::demangle_auto(name.into(), None).into_owned(),
        )
    };
    let mut frames = Vec::new();
    if let Some(mut inlined) = loader.and_then(|loader| loader.find_frames(offset).ok()) {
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
