//! The program and the libraries that a process has loaded.

use std::{fs::File, io, ops::Range, path::Path, time::UNIX_EPOCH};

use findshlibs::{IterationControl, Segment, SharedLibrary, TargetSharedLibrary};
use object::Object;

/// A loaded program or library. Its addresses are those of the process that loaded it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Image {
    /// Its file name, without the folder.
    pub(crate) name: String,
    /// In hex; empty if the linker wrote none.
    pub(crate) build_id: String,
    /// An address less this is the address in the file's own terms.
    pub(crate) bias: usize,
    pub(crate) code: Range<usize>,
    /// The unwind tables, which are empty where there are none.
    pub(crate) eh_frame_hdr: Range<usize>,
    pub(crate) eh_frame: Range<usize>,
}

/// This process's images. The program is the first.
pub(crate) fn loaded() -> Vec<Image> {
    let mut images = Vec::new();
    TargetSharedLibrary::each(|library| images.push(describe(library)));
    images
}

/// What tells a program's file from every other build: its build id, or else its size and time.
pub(crate) fn identity(program: &Path) -> io::Result<String> {
    let file = File::open(program)?;
    let metadata = file.metadata()?;
    let cache = object::ReadCache::new(file);
    Ok(match object::File::parse(&cache).and_then(|file| file.build_id()) {
        Ok(Some(id)) => id.iter().map(|byte| format!("{byte:02x}")).collect(),
        _ => {
            let modified = metadata.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default();
            format!("{}-{}", metadata.len(), modified.as_nanos())
        }
    })
}

/// Runs `work` under the loader's lock, so that no library is unloaded meanwhile.
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub(super) fn while_loaded(mut work: impl FnMut()) {
    TargetSharedLibrary::each(|_| {
        work();
        IterationControl::Break
    });
}

fn describe(library: &TargetSharedLibrary<'_>) -> Image {
    let mut image = Image {
        name: Path::new(library.name()).file_name().unwrap_or_default().display().to_string(),
        build_id: library.id().map(|id| id.to_string()).unwrap_or_default(),
        bias: library.virtual_memory_bias().0,
        ..Image::default()
    };
    let mut mapped = Vec::new();
    for segment in library.segments() {
        let start = segment.actual_virtual_memory_address(library).0;
        let range = start..start + segment.len();
        if segment.is_code() {
            image.code = if image.code.is_empty() { range.clone() } else { image.code.start..range.end };
        }
        if segment.is_load() {
            mapped.push(range);
        } else if segment.name() == "GNU_EH_FRAME" {
            image.eh_frame_hdr = range;
        }
    }
    if image.eh_frame_hdr.len() >= 8 {
        // SAFETY: the segment is mapped and constant, and the caller holds the loader's lock.
        let [version, encoding, _, _, offset @ ..] = unsafe { *(image.eh_frame_hdr.start as *const [u8; 8]) };
        // Linkers write the table's address as four signed bytes, relative to those bytes.
        if version == 1 && encoding == 0x1b {
            let start =
                (image.eh_frame_hdr.start + 4).wrapping_add_signed(i32::from_ne_bytes(offset) as isize);
            // Only a section header, which is not loaded, says where the table ends.
            let segment = mapped.iter().find(|segment| segment.contains(&start));
            image.eh_frame = segment.map_or(0..0, |segment| start..segment.end);
        }
    }
    image
}
