//! The thread that reads debug information. That takes seconds for a large program or from a cold
//! disk, which a worker that is exiting may not have.

use std::{
    path::PathBuf,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use super::symbols::{self, Index};
use crate::{
    note::Frame,
    sys::{self, images::Image, unwind},
};

/// How often a wait checks whether it may go on.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The debug information's memory is given back when it has not been needed for this many times as long as
/// its use took, within these bounds. So reading it again and again takes a small share of a processor.
const IDLE_FACTOR: u32 = 10;
const SHORTEST_IDLE: Duration = Duration::from_secs(1);
const LONGEST_IDLE: Duration = Duration::from_secs(30);

type Question = (Vec<Vec<usize>>, mpsc::Sender<Answer>);

pub(super) struct Answer {
    frames: Vec<Vec<Frame>>,
    /// The debug information could not be opened.
    failed: bool,
}

/// Turns addresses into frames. Its thread ends when this is dropped.
#[derive(Debug)]
pub(crate) struct Symbols {
    questions: mpsc::Sender<Question>,
    /// `None` for this process's own.
    images: Option<Vec<Image>>,
    has_failed: bool,
}

impl Default for Symbols {
    /// For this process. The thread starts at once, because a later start may meet a limit on threads.
    fn default() -> Self {
        Self::start(None, None)
    }
}

impl Symbols {
    /// For a dead process, if `program` is the build that it ran. `None` stands for this process's program.
    #[cfg(unix)]
    pub(crate) fn of_dead(images: Vec<Image>, program: Option<PathBuf>) -> Self {
        Self::start(Some(images), program)
    }

    fn start(images: Option<Vec<Image>>, program: Option<PathBuf>) -> Self {
        let (questions, inbox) = mpsc::channel();
        let theirs = images.clone();
        // Without a thread, the notes have offsets.
        let _ = thread::Builder::new()
            .name("lw-symbols".to_owned())
            .spawn(move || answer(Index::new(theirs, program), &inbox));
        Self { questions, images, has_failed: false }
    }

    /// Its questions go to the receiver.
    #[cfg(test)]
    pub(super) fn without_thread() -> (Self, mpsc::Receiver<Question>) {
        let (questions, inbox) = mpsc::channel();
        (Self { questions, images: None, has_failed: false }, inbox)
    }

    pub(crate) fn has_line_tables() -> bool {
        symbols::has_line_tables()
    }

    /// Starts the slow part of symbolizing ahead of need, for the stacks that are likely to be asked for.
    pub(crate) fn warm(&mut self, mut likely: Vec<Vec<usize>>) {
        if likely.is_empty() {
            // Only the first frame is one that a task's stack will have too.
            likely.push(unwind::here().into_iter().take(1).collect());
        }
        self.ask(likely);
    }

    /// The frames of each stack. They have only offsets if they are not ready when `pressed` holds.
    pub(super) fn frames(&mut self, stacks: Vec<Vec<usize>>, pressed: impl Fn() -> bool) -> Vec<Vec<Frame>> {
        if stacks.is_empty() {
            return Vec::new();
        }
        let answer = self.ask(stacks.clone());
        loop {
            match answer.recv_timeout(POLL_INTERVAL) {
                Ok(Answer { frames, failed }) => {
                    self.has_failed = failed;
                    return frames;
                }
                Err(RecvTimeoutError::Timeout) if !pressed() => {}
                Err(_) => return Index::new(self.images.clone(), None).frames(&stacks),
            }
        }
    }

    /// Whether the latest frames lack lines that another try may give.
    pub(super) fn has_failed(&self) -> bool {
        self.has_failed
    }

    fn ask(&mut self, stacks: Vec<Vec<usize>>) -> mpsc::Receiver<Answer> {
        let (reply, answer) = mpsc::channel();
        let _ = self.questions.send((stacks, reply));
        answer
    }
}

fn answer(mut index: Index, inbox: &mpsc::Receiver<Question>) {
    while let Ok(first) = inbox.recv() {
        let (mut question, mut busy) = (Ok(first), Duration::ZERO);
        while let Ok((stacks, reply)) = question {
            let began = Instant::now();
            let failed = !index.load(&stacks);
            let _ = reply.send(Answer { frames: index.frames(&stacks), failed });
            busy += began.elapsed();
            question = inbox.recv_timeout((busy * IDLE_FACTOR).clamp(SHORTEST_IDLE, LONGEST_IDLE));
        }
        if index.unload() {
            sys::process::trim_heap();
        }
    }
}
