//! A request's finished, unsampled spans, encoded and in bounded memory.

use crate::recorder::spans::{Record, records};

/// The bytes of spans that a request may keep.
const ROOM: usize = 256 << 10;
/// The largest span that is kept.
pub(super) const LARGEST: usize = ROOM / 8;
/// Enough for a dozen small spans, and small enough for the allocator's fastest path.
const FIRST_ROOM: usize = 1024;

#[derive(Debug, Default)]
pub(super) struct Kept {
    records: Vec<u8>,
    left_out: usize,
}

impl Kept {
    pub(super) fn push(&mut self, record: Record<'_>) {
        if record.len() > LARGEST {
            self.left_out += 1;
            return;
        }
        if self.records.len() + record.len() > ROOM {
            self.make_room();
        }
        // Powers of two, so that the allocation never passes the bound.
        let room = (self.records.len() + record.len()).next_power_of_two().max(FIRST_ROOM);
        self.records.reserve_exact(room - self.records.len());
        record.append_to(&mut self.records);
    }

    /// Drops the second quarter. The first spans say what the request was about, and the latest what it was
    /// doing when it got its note.
    #[cold]
    fn make_room(&mut self) {
        let mut first = 0;
        let mut end = 0;
        for record in records(&self.records) {
            if end >= ROOM / 2 {
                break;
            }
            end += record.len();
            if end <= ROOM / 4 {
                first = end;
            } else {
                self.left_out += 1;
            }
        }
        self.records.drain(first..end);
    }

    /// The records so far, which are then no longer kept.
    pub(super) fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.records)
    }

    pub(super) fn left_out(&self) -> usize {
        self.left_out
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn first_and_latest_spans_stay_and_every_other_is_counted(
            sizes in prop::collection::vec(1..LARGEST - 16, 1..80),
        ) {
            let mut kept = Kept::default();
            for (number, size) in sizes.iter().enumerate() {
                kept.push(Record { scope: &[number as u8], span: &vec![0; *size] });
                prop_assert!(kept.records.capacity() <= ROOM);
            }
            let numbers: Vec<_> = records(&kept.records).map(|record| usize::from(record.scope[0])).collect();
            prop_assert_eq!(numbers.len() + kept.left_out(), sizes.len());
            prop_assert_eq!((numbers[0], numbers[numbers.len() - 1]), (0, sizes.len() - 1));
        }
    }
}
