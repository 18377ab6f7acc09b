use proptest::prelude::*;

use super::*;
use crate::otel::export::lanes::Offered;

fn push(queue: &mut Queue, resource: &Arc<[u8]>, id: u32, len: usize, note: bool) {
    queue.push(resource, Record { scope: &id.to_le_bytes(), span: &vec![7; len] }, note);
}

fn ids(batch: &Batch) -> Vec<u32> {
    spans::records(&batch.records)
        .map(|record| u32::from_le_bytes(record.scope.try_into().unwrap()))
        .collect()
}

#[test]
fn ordinary_spans_are_given_up_before_notes() {
    let (mut queue, resource) = (Queue::new(None, 512), Arc::from([]));
    queue.room = 4 * PAGE_ROOM;
    queue.ordinary_room = 3 * PAGE_ROOM;
    (0..5).for_each(|id| push(&mut queue, &resource, id, 40_000, false));
    assert_eq!((queue.len(), queue.lost), (3, 2));
    (10..13).for_each(|id| push(&mut queue, &resource, id, 40_000, true));
    assert_eq!(ids(&queue.batch(10, usize::MAX).unwrap().0), [10, 11, 12, 0]);
    assert_eq!(queue.lost, 4);
}

#[test]
fn queue_size_limit_spares_notes() {
    let (mut queue, resource) = (Queue::new(Some(2), 512), Arc::from([]));
    (0..6).for_each(|id| push(&mut queue, &resource, id, 10, id >= 3));
    assert_eq!(ids(&queue.batch(10, usize::MAX).unwrap().0), [3, 4, 5, 0, 1]);
}

#[test]
fn a_batch_stays_under_its_size_unless_one_span_is_larger() {
    let (mut queue, resource) = (Queue::new(None, 512), Arc::from([]));
    for (id, len) in [(0, 400), (1, 400), (2, 400), (3, 5000), (4, 10)] {
        push(&mut queue, &resource, id, len, false);
    }
    for expected in [&[0, 1][..], &[2], &[3], &[4]] {
        assert_eq!(ids(&queue.batch(10, 1000).unwrap().0), expected);
        queue.settle(0);
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn every_span_is_delivered_once_or_counted_as_lost(
        steps in prop::collection::vec((0..5u8, 1..90_000usize, any::<bool>(), 0..2usize), 0..120),
    ) {
        let mut queue = Queue::new(None, 512);
        queue.room = 8 * PAGE_ROOM;
        queue.ordinary_room = 4 * PAGE_ROOM;
        let resources: [Arc<[u8]>; 2] = [Arc::from([1]), Arc::from([2])];
        let (mut pushed, mut arrived, mut sending) = (0, Vec::new(), None);
        for (step, len, note, resource) in steps {
            match step {
                0 => sending = queue.batch(len % 7 + 1, len * 2).map(|(batch, _)| batch),
                1 => if let Some(batch) = sending.take() {
                    arrived.extend(ids(&batch));
                    queue.settle(0);
                },
                _ => {
                    push(&mut queue, &resources[resource], pushed, len >> (len % 8) | 1, note);
                    pushed += 1;
                }
            }
            prop_assert!(queue.notes.size + queue.ordinary.size <= queue.room + 8);
        }
        while let Some((batch, _)) = queue.batch(5, usize::MAX) {
            arrived.extend(ids(&batch));
            queue.settle(0);
        }
        prop_assert_eq!(arrived.iter().collect::<std::collections::HashSet<_>>().len(), arrived.len());
        prop_assert_eq!((queue.delivered, queue.delivered + queue.lost), (arrived.len() as u64, pushed.into()));
    }
}

#[test]
fn spans_in_lanes_are_sent_before_the_queue_is_empty() {
    let (mut queue, resource) = (Queue::new(None, 512), Arc::from([]));
    let (lanes, record) = (queue.lanes(), Record { scope: &[0; 4], span: &[7] });
    assert!(matches!(lanes.offer(record), Offered::Refused));
    (0..LANE_LEN as u32).for_each(|id| push(&mut queue, &resource, id, 10, false));
    queue.open_lanes_if_busy(&resource);

    assert!(matches!(lanes.offer(record), Offered::Taken));
    assert_eq!(ids(&queue.batch(1000, usize::MAX).unwrap().0).len(), LANE_LEN + 1);
    assert!(matches!(lanes.offer(record), Offered::Taken));
    queue.settle(0);
    assert_eq!(queue.len(), 1);
    assert!(matches!(lanes.offer(record), Offered::Refused));
}

#[test]
fn queue_that_is_little_larger_than_a_batch_has_no_lanes() {
    let (mut queue, resource) = (Queue::new(Some(600), 512), Arc::from([]));
    (0..100).for_each(|id| push(&mut queue, &resource, id, 10, false));
    queue.open_lanes_if_busy(&resource);
    assert!(matches!(queue.lanes().offer(Record { scope: &[], span: &[7] }), Offered::Refused));
}
