//! Wraps flowc's operators as timely operators. A stateful one absorbs a commit's input, and then
//! emits what has changed.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use timely::ExchangeData;
use timely::container::CapacityContainerBuilder;
use timely::dataflow::Stream;
use timely::dataflow::channels::pact::{Exchange, ParallelizationContract, Pipeline};
use timely::dataflow::operators::Operator;
use timely::dataflow::operators::generic::OutputBuilder;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;
use timely::dataflow::operators::vec::Map;

use super::outputs::{Outputs, Port};
use crate::dataflow::arrangement::Scan;
use crate::dataflow::checkpoint::Gate;
use crate::dataflow::meter::Meter;
use crate::dataflow::rows::Batch;
use crate::dataflow::storage::Persist;
use crate::dataflow::{Collection, Flow, Time};

/// Messages, each with the worker that it is for.
pub type Addressed<'s, M> = Stream<'s, Time, Vec<(usize, M)>>;

pub fn to_addressee<M: ExchangeData + Clone>() -> impl ParallelizationContract<Time, Vec<(usize, M)>>
{
    Exchange::new(|(worker, _): &(usize, M)| *worker as u64)
}

pub trait Stateful<M = Arc<Batch>>: 'static {
    fn absorb(&mut self, input: usize, message: M, out: &mut Outputs);

    /// Ends the commit, or gives the next part of its output and says that more is to come.
    /// Downstream operators run between parts, while the rows are still in cache.
    fn flush(&mut self, out: &mut Outputs) -> bool;

    /// About how many bytes it holds between commits, outside any trace.
    fn size(&self) -> usize {
        0
    }
}

/// An operator whose state is in checkpoints.
pub trait Restorable: Stateful + Persist {
    /// Gives the next part of all its present output, and says whether more is to come. Operators
    /// whose output is a log have forgotten it, and are never asked.
    fn dump(&mut self, _scan: &mut Scan, _out: &mut Port) -> bool {
        unreachable!("a log is computed again rather than dumped")
    }
}

/// Keeps a restored operator from the commits that it has already taken in.
struct Gated<S> {
    state: Rc<RefCell<S>>,
    gate: Gate,
    scan: Scan,
}

impl<S: Restorable> Stateful for Gated<S> {
    fn absorb(&mut self, input: usize, batch: Arc<Batch>, out: &mut Outputs) {
        if self.gate.is_open() {
            self.state.borrow_mut().absorb(input, batch, out);
        }
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        let mut state = self.state.borrow_mut();
        match self.gate.is_open() {
            true => state.flush(out),
            false => self.gate.is_dumping() && state.dump(&mut self.scan, out.only()),
        }
    }

    fn size(&self) -> usize {
        self.state.borrow().size()
    }
}

fn count_rows(batches: &[(usize, Arc<Batch>)]) -> usize {
    batches.iter().map(|(_, batch)| batch.len()).sum()
}

impl<'s> Collection<'s> {
    /// Its batches, for an operator that depends on the order of all its input.
    pub(super) fn on_first_worker(&self) -> Addressed<'s, Arc<Batch>> {
        self.stream().map(|(_, batch)| (0, batch))
    }
}

impl<'s> Flow<'s> {
    pub(super) fn port(&self) -> Port {
        Port::new(self.scope.index(), self.scope.peers())
    }

    /// An operator that keeps nothing from one update to the next.
    pub(in crate::dataflow) fn stateless(
        &self,
        meter: Meter,
        input: &Collection<'s>,
        mut logic: impl FnMut(&Arc<Batch>, &mut Port) + 'static,
    ) -> Collection<'s> {
        let (mut port, stream) = (self.port(), input.stream());
        self.collection_of(stream.unary::<CapacityContainerBuilder<_>, _, _, _>(
            Pipeline,
            "Stateless",
            |_, _| {
                move |input, output| {
                    input.for_each(|capability, batches| {
                        let _timer = meter.start();
                        meter.add_rows_in(count_rows(batches));
                        batches.drain(..).for_each(|(_, batch)| logic(&batch, &mut port));
                        let mut results = port.take();
                        if !results.is_empty() {
                            meter.add_rows_out(count_rows(&results));
                            output.session(&capability).give_container(&mut results);
                        }
                    });
                }
            },
        ))
    }

    /// An operator that takes each message on the worker that it is addressed to.
    pub(in crate::dataflow) fn operator<M: ExchangeData + Clone>(
        &self,
        meter: Meter,
        inputs: Vec<Addressed<'s, M>>,
        (output_count, rows_in): (usize, fn(&M) -> usize),
        mut state: impl Stateful<M>,
    ) -> Vec<Collection<'s>> {
        let mut builder = OperatorBuilder::new("Stateful".to_owned(), self.scope);
        let activator = self.scope.activator_for(builder.operator_info().address);
        let mut inputs: Vec<_> =
            inputs.into_iter().map(|input| builder.new_input(input, to_addressee())).collect();
        let (mut outputs, streams): (Vec<_>, Vec<_>) = (0..output_count)
            .map(|_| builder.new_output())
            .map(|(output, stream)| {
                (OutputBuilder::<_, CapacityContainerBuilder<_>>::from(output), stream)
            })
            .unzip();

        let (mut out, mut time) = (Outputs { ports: vec![self.port(); output_count] }, 0);
        let cache = self.cache.clone();
        builder.build(move |mut capabilities| {
            move |frontiers| {
                let _timer = meter.start();
                for (number, input) in inputs.iter_mut().enumerate() {
                    input.for_each(|_, messages| {
                        for (_, message) in messages.drain(..) {
                            meter.add_rows_in(rows_in(&message));
                            state.absorb(number, message, &mut out);
                            cache.relieve();
                        }
                    });
                }
                let next =
                    frontiers.iter().filter_map(|input| input.frontier().first().copied()).min();
                let is_complete = next > Some(time);
                let is_flushing = is_complete && state.flush(&mut out);
                cache.relieve();
                for ((output, capability), port) in
                    outputs.iter_mut().zip(&capabilities).zip(&mut out.ports)
                {
                    let mut batches = port.take();
                    if !batches.is_empty() {
                        meter.add_rows_out(count_rows(&batches));
                        output.activate().session(capability).give_container(&mut batches);
                    }
                }
                match next {
                    None => capabilities.clear(),
                    Some(_) if is_flushing => activator.activate(),
                    Some(next) if is_complete => {
                        meter.set_state(|| state.size());
                        capabilities.iter_mut().for_each(|capability| capability.downgrade(&next));
                        time = next;
                    }
                    Some(_) => {}
                }
            }
        });
        streams.into_iter().map(|stream| self.collection_of(stream)).collect()
    }

    /// An operator from batches to one collection, which holds nothing between commits.
    pub(super) fn per_commit(
        &self,
        meter: Meter,
        inputs: impl IntoIterator<Item = Addressed<'s, Arc<Batch>>>,
        state: impl Stateful,
    ) -> Collection<'s> {
        self.operator(meter, Vec::from_iter(inputs), (1, |batch| batch.len()), state).remove(0)
    }

    /// `state`, as the checkpoint has it if there is one, and as later ones will save it.
    pub(super) fn restored<S: Restorable>(&self, state: S) -> impl Stateful + use<S> {
        Gated { state: self.keep(state), gate: self.gate(), scan: Scan::default() }
    }

    /// An operator from batches to one collection, whose state lasts.
    pub(super) fn stateful(
        &self,
        meter: Meter,
        inputs: impl IntoIterator<Item = Addressed<'s, Arc<Batch>>>,
        state: impl Restorable,
    ) -> Collection<'s> {
        self.per_commit(meter, inputs, self.restored(state))
    }

    /// A stream with no batches. An operator needs some input, or it would never end a commit.
    pub(super) fn nothing(&self) -> Addressed<'s, Arc<Batch>> {
        timely::dataflow::operators::Concatenate::concatenate(&self.scope, [])
    }
}
