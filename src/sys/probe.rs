//! A waker that tells when it is cloned, which is when a future is about to wait.

use std::{
    mem::ManuallyDrop,
    task::{RawWaker, RawWakerVTable, Waker},
};

/// Makes a clone, given the waker that the probe stands for.
type OnClone<'a> = &'a (dyn Fn(&Waker) -> Waker + Sync);

struct Probe<'a> {
    real: &'a Waker,
    on_clone: OnClone<'a>,
}

/// Runs `poll` with a waker that acts as `real` and whose clones `on_clone` makes.
pub(crate) fn with_waker<T>(real: &Waker, on_clone: OnClone<'_>, poll: impl FnOnce(&Waker) -> T) -> T {
    let probe = Probe { real: self::real(real), on_clone };
    // SAFETY: the waker is only lent out, and its clones are other wakers, so nothing refers to
    // `probe` after this call. Both of its fields are `Sync`, as a waker's data must be.
    let waker = unsafe { Waker::new((&raw const probe).cast(), &VTABLE) };
    poll(&waker)
}

#[inline]
pub(crate) fn is_probe(waker: &Waker) -> bool {
    std::ptr::eq(waker.vtable(), &VTABLE)
}

/// The waker that a probe stands for, or any other waker itself.
#[inline]
pub(crate) fn real(waker: &Waker) -> &Waker {
    // SAFETY: `VTABLE` is only ever paired with a `Probe` that outlives the waker.
    if is_probe(waker) { unsafe { &*waker.data().cast::<Probe<'_>>() }.real } else { waker }
}

static VTABLE: RawWakerVTable = RawWakerVTable::new(clone, wake, wake, |_| {});

unsafe fn clone(data: *const ()) -> RawWaker {
    // SAFETY: `VTABLE` is only ever paired with a live `Probe`.
    let probe = unsafe { &*data.cast::<Probe<'_>>() };
    let clone = ManuallyDrop::new((probe.on_clone)(probe.real));
    RawWaker::new(clone.data(), clone.vtable())
}

unsafe fn wake(data: *const ()) {
    // SAFETY: as in `clone`.
    unsafe { &*data.cast::<Probe<'_>>() }.real.wake_by_ref();
}

#[cfg(test)]
mod tests {
    use std::sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    };

    use super::*;
    use crate::util::sync::Wakes;

    #[test]
    fn clone_is_reported_and_outlives_the_probe() {
        let (wakes, clones) = (Arc::<Wakes>::default(), AtomicUsize::new(0));
        let on_clone = |real: &Waker| {
            clones.fetch_add(1, Ordering::Relaxed);
            real.clone()
        };
        let kept = with_waker(&wakes.clone().into(), &on_clone, |probe| {
            probe.wake_by_ref();
            probe.clone()
        });

        assert!(!is_probe(&kept));
        kept.wake();
        assert_eq!((clones.load(Ordering::Relaxed), wakes.0.load(Ordering::Relaxed)), (1, 2));
        assert_eq!(Arc::strong_count(&wakes), 1);
    }
}
