//! Remembers what a module said, so that it is not asked again.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;

/// A hash of what was asked.
pub type Question = [u8; 32];
/// JSON, as the worker gave it.
pub type Answer = Arc<[u8]>;

/// One derivation's answers that no read holds. They are stored, if the run has a state.
#[derive(Default)]
pub struct Answers {
    pub is_stored: bool,
    /// The answers from earlier runs that this run has not asked for yet.
    pub earlier: HashMap<Question, Answer>,
    /// Those whose reads have been taken back, each with the commit that did so.
    released: HashMap<Question, (Answer, u64)>,
    order_of_release: VecDeque<(u64, Question)>,
    /// The commit in hand, counted by this run.
    commit: u64,
    pub unsaved: Vec<(Question, Answer)>,
}

impl Answers {
    pub fn take(&mut self, question: &Question) -> Option<Answer> {
        self.released
            .remove(question)
            .map(|(answer, _)| answer)
            .or_else(|| self.earlier.remove(question))
    }

    pub fn record(&mut self, question: Question, answer: &Answer) {
        self.unsaved.extend(self.is_stored.then(|| (question, answer.clone())));
    }

    pub fn release(&mut self, question: Question, answer: Answer) {
        self.released.insert(question, (answer, self.commit));
        self.order_of_release.push_back((self.commit, question));
    }

    /// Ends a commit, and gives the answers that can go. A restart may make the last `replayable`
    /// commits again, and would then need those that they released.
    pub fn end_commit(&mut self, replayable: u64) -> Vec<Question> {
        self.commit += 1;
        let mut expired = Vec::new();
        while let Some((commit, question)) =
            self.order_of_release.pop_front_if(|(commit, _)| self.commit - *commit > replayable)
        {
            if self.released.get(&question).is_some_and(|(_, latest)| *latest == commit) {
                self.released.remove(&question);
                expired.push(question);
            }
        }
        expired
    }
}
