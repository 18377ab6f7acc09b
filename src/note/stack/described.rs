//! Positions turned into branches, each once for all the notes of a moment.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Position, Symbols,
    select::{self, Branch},
    statics,
};

/// How long a position's frames serve further notes.
const REUSED_FOR: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Described(HashMap<Arc<Position>, Arc<[Branch]>>);

thread_local! {
    /// What the notes of the last moment have needed, and since when. A crowd hangs in the same few places.
    static RECENT: RefCell<Option<(Instant, Described)>> = const { RefCell::new(None) };
}

impl Described {
    pub(super) fn of<'a>(
        positions: impl Iterator<Item = &'a Arc<Position>>,
        symbols: &mut Symbols,
        pressed: impl Fn() -> bool,
    ) -> Self {
        let wanted: HashSet<_> = positions.collect();
        RECENT.with_borrow_mut(|recent| {
            recent.take_if(|(since, _)| since.elapsed() > REUSED_FOR);
            let (_, Self(known)) = recent.get_or_insert_with(|| (Instant::now(), Self::default()));
            let new: Vec<_> = wanted.iter().filter(|position| !known.contains_key(**position)).collect();
            let stacks = new.iter().flat_map(|position| position.stacks().to_vec()).collect();
            let mut frames = symbols.frames(stacks, &pressed).into_iter();
            for position in new {
                let mut branches = select::branches(position, frames.by_ref().take(position.stacks().len()));
                if let (Position::Blocked { futex: Some(futex), .. }, [branch]) =
                    (&***position, &mut *branches)
                    && !branch.idle
                    && !pressed()
                {
                    branch.lock = statics::name_at(*futex);
                }
                known.insert(Arc::clone(position), branches.into());
            }
            let found = wanted.iter().map(|position| (Arc::clone(position), known[*position].clone()));
            let described = Self(found.collect());
            if symbols.has_failed() {
                *recent = None;
            }
            described
        })
    }

    pub(super) fn branches(&self, position: &Position) -> &[Branch] {
        self.0.get(position).map_or(&[], |branches| branches)
    }
}
