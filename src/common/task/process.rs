//! The processes of a simulation, which all share one thread.
//!
//! A task belongs to the process of the task that spawned it. The task is not polled while its
//! process is frozen, and never again once the process is killed, so not even its destructors run.

use std::cell::RefCell;
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::SystemTime;

use crate::Clock;
use crate::common::task::lock;

thread_local! {
    static CURRENT: RefCell<Option<Process>> = const { RefCell::new(None) };
}

/// A simulated process.
#[derive(Clone)]
pub struct Process(Arc<ProcessInner>);

struct ProcessInner {
    id: usize,
    wall_clock: Box<dyn Clock>,
    state: Mutex<RunState>,
}

enum RunState {
    Running,
    /// With the tasks that have been woken meanwhile.
    Frozen(Vec<Waker>),
    Dead,
}

impl Process {
    /// A running process whose host has this clock.
    pub fn new(id: usize, wall_clock: impl Clock) -> Self {
        let (wall_clock, state) = (Box::new(wall_clock), Mutex::new(RunState::Running));
        Self(Arc::new(ProcessInner { id, wall_clock, state }))
    }

    /// The process of the task that is being polled.
    pub fn current() -> Option<Self> {
        CURRENT.with_borrow(Clone::clone)
    }

    /// The number that it was given.
    pub fn id(&self) -> usize {
        self.0.id
    }

    pub(crate) fn wall_time(&self) -> SystemTime {
        self.0.wall_clock.now()
    }

    /// Makes `task` a part of this process.
    pub fn run<F: Future>(self, task: F) -> impl Future<Output = F::Output> {
        let mut task = Box::pin(task);
        poll_fn(move |cx| {
            match &mut *lock(&self.0.state) {
                RunState::Running => {}
                RunState::Frozen(woken) => {
                    woken.push(cx.waker().clone());
                    return Poll::Pending;
                }
                RunState::Dead => return Poll::Pending,
            }
            let _restore = Restore(CURRENT.replace(Some(self.clone())));
            task.as_mut().poll(cx)
        })
    }

    /// Stops it until it is thawed, as `SIGSTOP` does.
    pub fn freeze(&self) {
        let mut state = lock(&self.0.state);
        if matches!(*state, RunState::Running) {
            *state = RunState::Frozen(Vec::new());
        }
    }

    /// Resumes the process. The tasks that were woken while it was frozen run in random order.
    pub fn thaw(&self) {
        let mut state = lock(&self.0.state);
        if let RunState::Frozen(woken) = &mut *state {
            fastrand::shuffle(woken);
            woken.drain(..).for_each(Waker::wake);
            *state = RunState::Running;
        }
    }

    /// Ends it, as `SIGKILL` does.
    pub fn kill(&self) {
        *lock(&self.0.state) = RunState::Dead;
    }

    /// Whether it has been killed.
    pub fn is_dead(&self) -> bool {
        matches!(*lock(&self.0.state), RunState::Dead)
    }
}

/// Restores the previous current process on drop, even during a panic.
struct Restore(Option<Process>);

impl Drop for Restore {
    fn drop(&mut self) {
        CURRENT.set(self.0.take());
    }
}

opaque_debug!(Process);
