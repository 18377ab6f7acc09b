//! A value that a closure can take through a reference, with no more copying than a plain move.

use std::mem::ManuallyDrop;

/// Used in place of an `Option`, whose `take` writes a tag into the value and so has to copy it out first.
pub(crate) struct Held<T> {
    value: ManuallyDrop<T>,
    here: bool,
}

impl<T> Held<T> {
    #[inline(always)]
    pub(crate) fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), here: true }
    }

    /// # Panics
    /// As does any other use, if the value has been taken.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> T {
        assert!(self.here);
        self.here = false;
        // SAFETY: it was here, and with `here` cleared nothing reads or drops it again.
        unsafe { ManuallyDrop::take(&mut self.value) }
    }

    #[inline(always)]
    pub(crate) fn get(&mut self) -> &mut T {
        assert!(self.here);
        &mut self.value
    }
}

impl<T> Drop for Held<T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.here {
            drop(self.take());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;

    #[test]
    fn value_is_dropped_once_whether_or_not_it_is_taken() {
        let value = Rc::new(());
        let [mut emptied, kept] = [(); 2].map(|()| Held::new(value.clone()));
        let taken = emptied.take();
        drop((emptied, kept));
        assert_eq!(Rc::strong_count(&taken), 2);
    }

    #[test]
    #[should_panic(expected = "self.here")]
    fn value_cannot_be_taken_twice() {
        let mut held = Held::new(String::new());
        let _ = (held.take(), held.take());
    }
}
