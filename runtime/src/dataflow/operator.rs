//! The frames of operators. A stateful one absorbs a commit's input, and then emits what has changed.

use std::sync::Arc;

use timely::ExchangeData;
use timely::container::CapacityContainerBuilder;
use timely::dataflow::Stream;
use timely::dataflow::channels::pact::{Exchange, ParallelizationContract, Pipeline};
use timely::dataflow::operators::Operator;
use timely::dataflow::operators::generic::OutputBuilder;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;

use super::batch::Batch;
use super::row::{self, OwnedRow, Row};
use super::{Flow, Rows, Time};

/// How many updates travel together: enough to amortise a message, few enough to stay in cache.
pub const BATCH: usize = 192;

/// Messages, each with the worker that it is for.
pub type Addressed<'s, M> = Stream<'s, Time, Vec<(usize, M)>>;

pub fn to_addressee<M: ExchangeData + Clone>() -> impl ParallelizationContract<Time, Vec<(usize, M)>>
{
    Exchange::new(|(worker, _): &(usize, M)| *worker as u64)
}

pub trait Stateful<M = Arc<Batch>>: 'static {
    fn absorb(&mut self, port: usize, message: M, out: &mut Outputs);

    /// Is told, perhaps more than once, that `port` has nothing more in this commit.
    fn exhausted(&mut self, _port: usize) {}

    /// Ends the commit, or gives the next part of its output and says that more is to come.
    /// Downstream operators run between parts, while the rows are still in cache.
    fn flush(&mut self, out: &mut Outputs) -> bool;
}

#[derive(Clone, Default)]
struct Port {
    open: Batch,
    sealed: Vec<(usize, Arc<Batch>)>,
    finished: bool,
}

pub struct Outputs {
    pub time: Time,
    worker: usize,
    ports: Vec<Port>,
}

impl Outputs {
    /// The batch that takes the next updates.
    #[inline]
    pub fn to(&mut self, port: usize) -> &mut Batch {
        let port = &mut self.ports[port];
        if port.open.len() >= BATCH {
            port.sealed.push((self.worker, Arc::new(port.open.seal())));
        }
        &mut port.open
    }

    /// Emits a batch as it is.
    pub fn pass_on(&mut self, port: usize, batch: &Arc<Batch>) {
        self.ports[port].sealed.push((self.worker, batch.clone()));
    }

    /// Emits the step from `old` to `new`.
    #[inline]
    pub fn replace(&mut self, port: usize, old: Option<&OwnedRow>, new: Option<&OwnedRow>) {
        if old != new {
            old.into_iter().for_each(|old| self.to(port).push(old.row(), -1));
            new.into_iter().for_each(|new| self.to(port).push(new.row(), 1));
        }
    }

    /// Tells the readers of `port`, during a flush, that it has nothing more in this commit.
    pub fn finish(&mut self, port: usize) {
        self.ports[port].finished = true;
    }

    fn take(&mut self, port: usize) -> Vec<(usize, Arc<Batch>)> {
        let Port { open, sealed, .. } = &mut self.ports[port];
        sealed.extend((!open.is_empty()).then(|| (self.worker, Arc::new(open.seal()))));
        std::mem::take(sealed)
    }
}

/// Which worker's operator takes a row.
#[derive(Clone, Copy)]
pub enum Route {
    ByKey,
    /// For operators that depend on the order of all their input.
    ToFirstWorker,
    Stay,
}

impl<'s> Flow<'s> {
    fn outputs(&self, count: usize) -> Outputs {
        Outputs { time: 0, worker: self.scope.index(), ports: vec![Port::default(); count] }
    }

    /// An operator that has `ports` outputs and keeps nothing from one update to the next.
    fn stateless(
        &self,
        name: &str,
        input: &Rows<'s>,
        ports: usize,
        mut logic: impl FnMut(&Arc<Batch>, &mut Outputs) + 'static,
        address: fn(usize, usize) -> usize,
    ) -> Addressed<'s, Arc<Batch>> {
        let mut out = self.outputs(ports);
        input.stream().unary::<CapacityContainerBuilder<_>, _, _, _>(Pipeline, name, |_, _| {
            move |input, output| {
                input.for_each(|capability, batches| {
                    batches.drain(..).for_each(|(_, batch)| logic(&batch, &mut out));
                    let mut results = Vec::new();
                    for port in 0..ports {
                        let batches = out.take(port).into_iter();
                        results.extend(batches.map(|(own, batch)| (address(own, port), batch)));
                    }
                    if !results.is_empty() {
                        output.session(&capability).give_container(&mut results);
                    }
                });
            }
        })
    }

    pub(super) fn each_batch(
        &self,
        name: &str,
        input: &Rows<'s>,
        logic: impl FnMut(&Arc<Batch>, &mut Outputs) + 'static,
    ) -> Rows<'s> {
        self.collection_of(self.stateless(name, input, 1, logic, |own, _| own))
    }

    /// Addresses each row to the worker that owns its `hash`.
    pub(super) fn partition(
        &self,
        input: &Rows<'s>,
        mut hash: impl FnMut(Row<'_>) -> u64 + 'static,
    ) -> Addressed<'s, Arc<Batch>> {
        let workers = self.scope.peers();
        if workers == 1 {
            return input.stream();
        }
        let divide = move |batch: &Arc<Batch>, out: &mut Outputs| {
            for (row, diff) in batch.iter() {
                out.to(row::route(hash(row), workers)).push(row, diff);
            }
        };
        self.stateless("Partition", input, workers, divide, |_, port| port)
    }

    pub(super) fn routed(&self, input: &Rows<'s>, route: Route) -> Addressed<'s, Arc<Batch>> {
        use timely::dataflow::operators::vec::Map;
        match route {
            Route::ByKey => self.partition(input, |row| row::hash(row.key())),
            Route::ToFirstWorker => input.stream().map(|(_, batch)| (0, batch)),
            Route::Stay => input.stream(),
        }
    }

    pub(super) fn stateful<M: ExchangeData + Clone>(
        &self,
        name: &str,
        inputs: impl IntoIterator<Item = Addressed<'s, M>>,
        output_count: usize,
        mut state: impl Stateful<M>,
    ) -> Vec<Rows<'s>> {
        // An operator's inputs must be built before it.
        let inputs: Vec<_> = inputs.into_iter().collect();
        let mut builder = OperatorBuilder::new(name.to_owned(), self.scope);
        let activator = self.scope.activator_for(builder.operator_info().address);

        let mut inputs: Vec<_> =
            inputs.into_iter().map(|input| builder.new_input(input, to_addressee())).collect();
        let (mut ports, streams): (Vec<_>, Vec<_>) = (0..output_count)
            .map(|_| builder.new_output())
            .map(|(port, stream)| {
                (OutputBuilder::<_, CapacityContainerBuilder<_>>::from(port), stream)
            })
            .unzip();

        let mut out = self.outputs(output_count);
        builder.build(move |mut capabilities| {
            move |frontiers| {
                let earliest = |port: usize| frontiers[port].frontier().first().copied();
                for port in (0..inputs.len()).filter(|port| earliest(*port) > Some(out.time)) {
                    state.exhausted(port);
                }
                for (port, input) in inputs.iter_mut().enumerate() {
                    input.for_each(|_, messages| {
                        messages.drain(..).for_each(|(_, each)| state.absorb(port, each, &mut out))
                    });
                }
                let next = (0..inputs.len()).filter_map(earliest).min();
                let flushing = next > Some(out.time) && state.flush(&mut out);
                for (index, (port, capability)) in ports.iter_mut().zip(&capabilities).enumerate() {
                    let mut batches = out.take(index);
                    if !batches.is_empty() {
                        port.activate().session(capability).give_container(&mut batches);
                    }
                }
                let Some(next) = next else { return capabilities.clear() };
                for (capability, port) in capabilities.iter_mut().zip(&mut out.ports) {
                    if std::mem::take(&mut port.finished) || !flushing {
                        capability.downgrade(&next);
                    }
                }
                if flushing { activator.activate() } else { out.time = next }
            }
        });
        streams.into_iter().map(|stream| self.collection_of(stream)).collect()
    }

    /// A stateful operator from rows to one collection of rows.
    pub(super) fn stateful_rows(
        &self,
        name: &str,
        inputs: &[&Rows<'s>],
        route: Route,
        state: impl Stateful,
    ) -> Rows<'s> {
        self.stateful(name, inputs.iter().map(|rows| self.routed(rows, route)), 1, state).remove(0)
    }
}
