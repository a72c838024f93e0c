//! An all-gather: every worker, in every process, gives one message and gets those of all.

use std::cell::RefCell;
use std::rc::Rc;

use timely::ExchangeData;
use timely::container::CapacityContainerBuilder;
use timely::dataflow::InputHandle;
use timely::dataflow::operators::Inspect;
use timely::dataflow::operators::vec::Broadcast;
use timely::worker::Worker;

pub struct AllGather<T: ExchangeData + Clone> {
    input: InputHandle<u64, CapacityContainerBuilder<Vec<(u64, T)>>>,
    /// The messages received, each with its round. A quick worker may already be in the next round.
    received: Rc<RefCell<Vec<(u64, T)>>>,
}

impl<T: ExchangeData + Clone> AllGather<T> {
    pub fn new(worker: &mut Worker) -> Self {
        let (mut input, received) = (InputHandle::new(), Rc::<RefCell<Vec<_>>>::default());
        let inbox = received.clone();
        worker.dataflow(|scope| {
            let receive = move |message: &(u64, T)| inbox.borrow_mut().push(message.clone());
            input.to_stream(scope).broadcast().inspect(receive);
        });
        AllGather { input, received }
    }

    /// What the others have given so far, in the round that this worker has yet to join.
    pub fn so_far(&self) -> Vec<T> {
        let received = self.received.borrow();
        let current = received.iter().filter(|(round, _)| round == self.input.time());
        current.map(|(_, message)| message.clone()).collect()
    }

    /// Gives this worker's message, and waits for every worker's message.
    pub fn poll(&mut self, worker: &mut Worker, message: T) -> Vec<T> {
        let round = *self.input.time();
        if worker.peers() == 1 {
            return vec![message];
        }
        self.input.send((round, message));
        self.input.advance_to(round + 1);
        let is_current = |(given_in, _): &(u64, T)| *given_in == round;
        while self.received.borrow().iter().filter(|each| is_current(each)).count() < worker.peers()
        {
            worker.step_or_park(None);
        }
        let mut received = self.received.borrow_mut();
        received.extract_if(.., |each| is_current(each)).map(|(_, message)| message).collect()
    }
}
