//! The frame of a stateful operator: it absorbs a commit's input, and then emits what has changed.

use differential_dataflow::AsCollection;
use timely::ExchangeData;
use timely::container::CapacityContainerBuilder;
use timely::dataflow::Stream;
use timely::dataflow::channels::pact::Exchange;
use timely::dataflow::operators::generic::OutputBuilder;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;

use super::{Flow, Row, Rows, Time, row};

pub type Update = (Row, Time, isize);

/// How many updates travel together: enough to amortise a message, few enough to stay in cache.
pub const BATCH: usize = 1024;

pub trait Stateful: 'static {
    type Input: ExchangeData + Clone;

    fn absorb(&mut self, port: usize, input: Self::Input, out: &mut Outputs);

    /// Ends the commit.
    fn flush(&mut self, _out: &mut Outputs) {}

    /// Gives the next part of the commit's output. Downstream operators run between parts, while
    /// the rows are still in cache.
    fn flush_more(&mut self, _out: &mut Outputs) -> bool {
        false
    }
}

pub struct Outputs {
    pub time: Time,
    batches: Vec<Vec<Vec<Update>>>,
}

impl Outputs {
    #[inline]
    pub fn give(&mut self, port: usize, row: Row, diff: isize) {
        let batches = &mut self.batches[port];
        match batches.last_mut().filter(|batch| batch.len() < BATCH) {
            Some(batch) => batch.push((row, self.time, diff)),
            None => batches.push(vec![(row, self.time, diff)]),
        }
    }

    /// Emits the step from `old` to `new`.
    #[inline]
    pub fn replace(&mut self, port: usize, old: Option<Row>, new: Option<&Row>) {
        if old.as_ref() != new {
            old.into_iter().for_each(|old| self.give(port, old, -1));
            new.into_iter().for_each(|new| self.give(port, new.clone(), 1));
        }
    }
}

pub fn by_key((row, ..): &Update) -> u64 {
    row::route(row::hash(row.key()))
}

/// For operators that depend on the order of all their input.
pub fn to_one_worker(_: &Update) -> u64 {
    0
}

impl<'s> Flow<'s> {
    pub(super) fn stateful<S: Stateful>(
        &self,
        name: &str,
        inputs: impl IntoIterator<Item = Stream<'s, Time, Vec<S::Input>>>,
        route: fn(&S::Input) -> u64,
        output_count: usize,
        mut state: S,
    ) -> Vec<Rows<'s>> {
        let mut builder = OperatorBuilder::new(name.to_owned(), self.scope);
        let activator = self.scope.activator_for(builder.operator_info().address);
        let mut inputs: Vec<_> = inputs
            .into_iter()
            .map(|input| builder.new_input(input, Exchange::new(route)))
            .collect();
        let (mut ports, streams): (Vec<_>, Vec<_>) = (0..output_count)
            .map(|_| builder.new_output::<Vec<Update>>())
            .map(|(port, stream)| {
                (OutputBuilder::<_, CapacityContainerBuilder<_>>::from(port), stream)
            })
            .unzip();

        builder.build(move |mut capabilities| {
            let mut out = Outputs { time: 0, batches: vec![Vec::new(); output_count] };
            let mut flushing = false;
            move |frontiers| {
                for (port, input) in inputs.iter_mut().enumerate() {
                    input.for_each(|_, batch| {
                        batch.drain(..).for_each(|item| state.absorb(port, item, &mut out))
                    });
                }
                let next = frontiers
                    .iter()
                    .filter_map(|frontier| frontier.frontier().first().copied())
                    .min();
                let complete = next.is_some_and(|next| next > out.time);
                if complete {
                    if !flushing {
                        state.flush(&mut out);
                    }
                    flushing = state.flush_more(&mut out);
                }
                for ((port, capability), batches) in
                    ports.iter_mut().zip(&capabilities).zip(&mut out.batches)
                {
                    if !batches.is_empty() {
                        port.activate().session(capability).give_containers(batches.iter_mut());
                        batches.clear();
                    }
                }
                match next {
                    None => capabilities.clear(),
                    Some(_) if flushing => activator.activate(),
                    Some(next) => {
                        out.time = next;
                        capabilities.iter_mut().for_each(|capability| capability.downgrade(&next));
                    }
                }
            }
        });
        streams
            .into_iter()
            .map(|stream| Rows(stream.as_collection().probe_with(&self.probe)))
            .collect()
    }

    /// A stateful operator from rows to one collection of rows.
    pub(super) fn stateful_rows(
        &self,
        name: &str,
        inputs: &[&Rows<'s>],
        route: fn(&Update) -> u64,
        state: impl Stateful<Input = Update>,
    ) -> Rows<'s> {
        self.stateful(name, inputs.iter().map(|rows| rows.0.inner.clone()), route, 1, state)
            .remove(0)
    }
}
