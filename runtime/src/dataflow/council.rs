//! Lets all the workers, in every process, hear one statement from each.

use std::cell::RefCell;
use std::rc::Rc;

use timely::ExchangeData;
use timely::container::CapacityContainerBuilder;
use timely::dataflow::InputHandle;
use timely::dataflow::operators::Inspect;
use timely::dataflow::operators::vec::Broadcast;
use timely::worker::Worker;

pub struct Council<T: ExchangeData + Clone> {
    input: InputHandle<u64, CapacityContainerBuilder<Vec<(u64, T)>>>,
    /// Each with its round. A quick worker may already have spoken in the next.
    heard: Rc<RefCell<Vec<(u64, T)>>>,
}

impl<T: ExchangeData + Clone> Council<T> {
    pub fn new(worker: &mut Worker) -> Self {
        let (mut input, heard) = (InputHandle::new(), Rc::<RefCell<Vec<_>>>::default());
        let inbox = heard.clone();
        worker.dataflow(|scope| {
            let hear = move |statement: &(u64, T)| inbox.borrow_mut().push(statement.clone());
            input.to_stream(scope).broadcast().inspect(hear);
        });
        Council { input, heard }
    }

    /// What the others have said so far in the round that this worker has yet to speak in.
    pub fn so_far(&self) -> Vec<T> {
        let heard = self.heard.borrow();
        let current = heard.iter().filter(|(round, _)| round == self.input.time());
        current.map(|(_, statement)| statement.clone()).collect()
    }

    /// Speaks, and waits for every worker's statement.
    pub fn poll(&mut self, worker: &mut Worker, statement: T) -> Vec<T> {
        let round = *self.input.time();
        if worker.peers() == 1 {
            return vec![statement];
        }
        self.input.send((round, statement));
        self.input.advance_to(round + 1);
        let is_current = |(said_in, _): &(u64, T)| *said_in == round;
        while self.heard.borrow().iter().filter(|each| is_current(each)).count() < worker.peers() {
            worker.step_or_park(None);
        }
        let mut heard = self.heard.borrow_mut();
        heard.extract_if(.., |each| is_current(each)).map(|(_, statement)| statement).collect()
    }
}
