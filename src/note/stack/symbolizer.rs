//! The thread that reads debug information. That takes seconds for a large program or from a cold
//! disk, which a worker that is exiting may not have.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    time::Duration,
};

use super::symbols::{self, Index};
use crate::{note::Frame, sys::unwind, util::sync};

/// How often a wait looks whether it may go on.
const GLANCE: Duration = Duration::from_millis(10);

type Question = (Vec<Vec<usize>>, mpsc::Sender<Vec<Vec<Frame>>>);

/// Turns addresses into frames. The thread starts at first need.
#[derive(Debug, Default)]
pub(crate) struct Symbols(pub(super) Option<mpsc::Sender<Question>>);

impl Symbols {
    pub(crate) fn has_line_tables() -> bool {
        symbols::has_line_tables()
    }

    /// Starts the slow part of the first symbolizing ahead of need.
    pub(crate) fn warm(&mut self) {
        // Only the first frame is one that a task's stack will have too.
        self.ask(vec![unwind::here().into_iter().take(1).collect()]);
    }

    /// The frames of each stack. They have only offsets if they are not ready when `pressed` holds.
    pub(super) fn frames(&mut self, stacks: Vec<Vec<usize>>, pressed: impl Fn() -> bool) -> Vec<Vec<Frame>> {
        if stacks.is_empty() {
            return Vec::new();
        }
        let answer = self.ask(stacks.clone());
        loop {
            match answer.recv_timeout(GLANCE) {
                Ok(frames) => return frames,
                Err(RecvTimeoutError::Timeout) if !pressed() => {}
                Err(_) => return look_up(&mut Index::bare(), &stacks),
            }
        }
    }

    fn ask(&mut self, stacks: Vec<Vec<usize>>) -> mpsc::Receiver<Vec<Vec<Frame>>> {
        let (reply, answer) = mpsc::channel();
        let _ = self.0.get_or_insert_with(start).send((stacks, reply));
        answer
    }
}

fn start() -> mpsc::Sender<Question> {
    let (sender, questions) = mpsc::channel::<Question>();
    sync::spawn("symbols", move || {
        let mut index = Index::load();
        for (stacks, reply) in questions {
            let _ = reply.send(look_up(&mut index, &stacks));
        }
    });
    sender
}

fn look_up(index: &mut Index, stacks: &[Vec<usize>]) -> Vec<Vec<Frame>> {
    stacks.iter().map(|stack| index.frames(stack)).collect()
}
