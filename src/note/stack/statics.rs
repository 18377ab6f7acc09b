//! The names of the program's `static` variables, by which a note says which lock a thread waits on.

use std::{fs::File, ops::Range, sync::OnceLock};

use object::{Object, ObjectSection, ObjectSymbol, SectionKind};

use crate::sys::{self, images};

type Statics = Vec<(Range<usize>, String)>;

/// The `static` that `address` lies in. `None` for the heap, a stack, or a stripped program.
pub(super) fn name_at(address: usize) -> Option<String> {
    static STATICS: OnceLock<Statics> = OnceLock::new();
    // A failure is not kept, because it may be for lack of descriptors.
    if STATICS.get().is_none() {
        let _ = STATICS.set(read()?);
    }
    STATICS.get()?.iter().find(|(range, _)| range.contains(&address)).map(|(_, name)| name.clone())
}

fn read() -> Option<Statics> {
    let bias = images::loaded().first()?.bias;
    let cache = object::ReadCache::new(File::open(sys::running_image().ok()?).ok()?);
    let file = object::File::parse(&cache).ok()?;
    let writable: Vec<_> = file
        .sections()
        .filter(|section| matches!(section.kind(), SectionKind::Data | SectionKind::UninitializedData))
        .map(|section| Some(section.index()))
        .collect();
    let statics = file.symbols().filter(|symbol| writable.contains(&symbol.section_index()));
    let named = statics.filter_map(|symbol| {
        let start = bias.wrapping_add(symbol.address() as usize);
        let name = addr2line::demangle_auto(symbol.name().ok()?.into(), None);
        // Each `tracing` macro has one, so they would be most of the list.
        (!name.contains("__CALLSITE")).then(|| (start..start + symbol.size() as usize, name.into_owned()))
    });
    Some(named.collect())
}
