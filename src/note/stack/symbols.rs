//! Addresses into functions, files and lines.

use std::{
    collections::HashMap,
    error::Error,
    fs::{self, File},
    path::{Path, PathBuf},
};

use addr2line::Loader;
use object::Object;

use super::select::LAYER;
use crate::{
    note::Frame,
    sys::{
        self,
        images::{self, Image},
    },
    util::log,
};

/// The addresses that are remembered while the debug information is not loaded.
const MOST_KNOWN: usize = 2048;

/// Symbolizes the addresses of one process, and remembers what it found. Until it is loaded, it reads
/// nothing from disk, and gives only build ids and offsets.
pub(super) struct Index {
    /// The program is the first. Only its debug information is read: libraries have little, and libc's is huge.
    images: Vec<Image>,
    is_own: bool,
    /// The program's file, if that is not this process's.
    program: Option<PathBuf>,
    loader: Option<Loader>,
    has_warned: bool,
    known: HashMap<usize, Vec<Frame>>,
}

impl Index {
    /// With no `images`, for this process.
    pub(super) fn new(images: Option<Vec<Image>>, program: Option<PathBuf>) -> Self {
        let is_own = images.is_none();
        let images = images.unwrap_or_else(images::loaded);
        Self { images, is_own, program, loader: None, has_warned: false, known: HashMap::new() }
    }

    /// Opens the debug information if `stacks` need it. False after a failure, and the next call tries again.
    pub(super) fn load(&mut self, stacks: &[Vec<usize>]) -> bool {
        if self.loader.is_some() || stacks.iter().all(|stack| self.knows(stack)) {
            return true;
        }
        if self.is_own {
            self.images = images::loaded();
        }
        match self.open() {
            Ok(loader) => self.loader = Some(loader),
            Err(_) if self.has_warned => {}
            Err(error) if self.is_own => log::warn(format!(
                "the program's debug information cannot be read, so this note has no lines; the next one tries again: {error}"
            )),
            Err(error) => {
                log::warn(format!("the notes of a dead worker have offsets in place of lines: {error}"))
            }
        }
        self.has_warned = self.loader.is_none();
        self.loader.is_some()
    }

    fn knows(&self, stack: &[usize]) -> bool {
        let mut found = stack.iter().map(|address| self.known.get(address));
        found
            .find(|frames| frames.is_none_or(|frames| has_layer(frames)))
            .is_none_or(|frames| frames.is_some())
    }

    fn open(&self) -> Result<Loader, Box<dyn Error>> {
        let program = self.program.clone().map_or_else(sys::running_image, Ok)?;
        if !self.is_own
            && self.images.first().map(|image| &image.build_id) != Some(&images::identity(&program)?)
        {
            return Err("it ran another build than this program".into());
        }
        Loader::new(debug_file(&program)?.unwrap_or(program))
    }

    /// Says whether the debug information was loaded.
    pub(super) fn unload(&mut self) -> bool {
        if self.known.len() > MOST_KNOWN {
            self.known = HashMap::new();
        }
        self.loader.take().is_some()
    }

    /// The frames of each stack out to the layer's, inlined ones included, innermost first.
    pub(super) fn frames(&mut self, stacks: &[Vec<usize>]) -> Vec<Vec<Frame>> {
        stacks.iter().map(|stack| self.frames_of(stack)).collect()
    }

    fn frames_of(&mut self, stack: &[usize]) -> Vec<Frame> {
        let mut frames = Vec::new();
        for &address in stack {
            let from = frames.len();
            let look_up = || look_up(&self.images, self.loader.as_ref(), address);
            if self.loader.is_some() {
                frames.extend_from_slice(self.known.entry(address).or_insert_with(look_up));
            } else {
                frames.extend(self.known.get(&address).cloned().unwrap_or_else(look_up));
            }
            // What called the layer is never shown, and is most of what there is to read.
            if has_layer(&frames[from..]) {
                break;
            }
        }
        frames
    }
}

fn has_layer(frames: &[Frame]) -> bool {
    frames.iter().any(|frame| frame.function.contains(LAYER))
}

/// Whether the program has line tables. Reads only section headers.
pub(super) fn has_line_tables() -> bool {
    sys::running_image().is_ok_and(|program| debug_file(&program).is_ok_and(|file| file.is_some()))
}

/// The file that has the program's debug information: itself, or a separate one of the same build where
/// gdb would look for it.
fn debug_file(program: &Path) -> Result<Option<PathBuf>, Box<dyn Error>> {
    let cache = object::ReadCache::new(File::open(program)?);
    let file = object::File::parse(&cache)?;
    if file.has_debug_symbols() || file.format() != object::BinaryFormat::Elf {
        return Ok(Some(program.to_owned()));
    }
    let id = images::identity(program)?;
    let mut places = vec![format!("/usr/lib/debug/.build-id/{}/{}.debug", &id[..2], &id[2..]).into()];
    if let Some((name, _)) = file.gnu_debuglink()? {
        let (name, real) =
            (str::from_utf8(name)?, fs::read_link(program).unwrap_or_else(|_| program.to_owned()));
        places.extend([real.with_file_name(name), real.with_file_name(".debug").join(name)]);
    }
    Ok(places.into_iter().find(|place: &PathBuf| images::identity(place).is_ok_and(|its| its == id)))
}

fn look_up(images: &[Image], loader: Option<&Loader>, address: usize) -> Vec<Frame> {
    let Some(image) = images.iter().find(|image| image.code.contains(&address)) else {
        return Vec::new();
    };
    let loader = loader.filter(|_| images.first() == Some(image));
    let offset = address.wrapping_sub(image.bias) as u64;
    let mut frames = Vec::new();
    if let Some(mut inlined) = loader.and_then(|loader| loader.find_frames(offset).ok()) {
        while let Ok(Some(frame)) = inlined.next() {
            let function = frame.function.as_ref().and_then(|name| name.demangle().ok());
            frames.push(Frame {
                function: function.unwrap_or_default().into(),
                file: frame.location.as_ref().and_then(|at| at.file).map(Into::into),
                line: frame.location.and_then(|at| at.line),
                ..Frame::default()
            });
        }
    }
    // With `line-tables-only` a name has no path, which the symbol table has for all but inlined functions.
    let mut outermost = frames.pop().unwrap_or_default();
    let before_generics = outermost.function.split('<').next().unwrap_or_default();
    if !outermost.function.starts_with('<') && !before_generics.contains("::") {
        match loader.and_then(|loader| loader.find_symbol(offset)) {
            Some(name) => outermost.function = addr2line::demangle_auto(name.into(), None).into_owned(),
            None if outermost.function.is_empty() => {
                outermost.function = format!("{}[{}]+{offset:#x}", image.name, image.build_id);
            }
            None => {}
        }
    }
    frames.push(outermost);
    frames
}
