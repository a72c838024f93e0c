//! Tries again when the other side has gone away.

use std::time::{Duration, Instant};

use super::{Peer, Watch};
use crate::error::{Error, Result, tell};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// How long a run that is meant to end goes on trying.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub enum Failure {
    /// A transient failure, which is worth retrying.
    Transient(String),
    /// A failure that someone has to fix.
    Final(Error),
}

pub type Attempt<T> = Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Failure::Final(error)
    }
}

impl Watch {
    /// Repeats `attempt` for `task` with growing pauses, until it ends one way or the other.
    pub(crate) fn retry<T>(
        &self,
        task: &Peer,
        mut attempt: impl FnMut() -> Attempt<T>,
    ) -> Result<T> {
        let (mut pause, mut trouble) = (FIRST_PAUSE, None);
        loop {
            let started = Instant::now();
            let cause = match attempt() {
                Ok(outcome) => {
                    self.mark_up(task);
                    return Ok(outcome);
                }
                Err(Failure::Final(error)) => return Err(error.at(task)),
                Err(Failure::Transient(cause)) => cause.chars().take(400).collect::<String>(),
            };
            self.mark_down(task);
            // An attempt that went on for a while was working, unless it was waiting for a timeout.
            if started.elapsed() > LONGEST_PAUSE / 5 {
                pause = FIRST_PAUSE;
                trouble.take_if(|_| self.is_endless || started.elapsed() > 2 * PATIENCE);
            }
            if trouble.as_ref().is_none_or(|(_, known)| *known != cause) && !self.is_stopping() {
                tell(format_args!("warning: {task}: {cause}; trying again"));
            }
            let since = trouble.map_or_else(Instant::now, |(since, _)| since);
            if self.rest(pause) || !self.is_endless && since.elapsed() > PATIENCE {
                return Err(Error::new(cause).at(task).hint(
                    "make sure that it is up and can be reached, and run the same command again",
                ));
            }
            self.count_retry();
            (pause, trouble) = (LONGEST_PAUSE.min(2 * pause), Some((since, cause)));
        }
    }
}
