//! Has a collection decode each field that is bound as a parameter, once, into a typed slot.
//!
//! Its readers then take a number or plain text from that slot, and parse nothing. A derivation
//! that passes a field on unchanged passes the decoded value on too.

use std::collections::{BTreeMap, BTreeSet};

use flowc_runtime::json::Types;
use flowc_runtime::spec::dataflow::View;
use flowc_runtime::spec::{Coercion, CollectionId};

use crate::ir::{Attribute, Binding, Column, ColumnId, Function, Query, Scalar};
use crate::rel::{Graph, Logical, Rel, RelId};

/// The members that are wanted decoded, of each view of a collection.
type Wanted = BTreeMap<(CollectionId, View), BTreeSet<(String, Coercion)>>;

pub fn decode(logical: &mut Logical) {
    let mut definers = BTreeMap::<_, Vec<_>>::new();
    for id in logical.order() {
        if let Rel::Get { .. } | Rel::Rename { .. } = logical.graph[id] {
            logical
                .graph
                .columns_of(id)
                .into_iter()
                .for_each(|column| definers.entry(column).or_default().push(id));
        }
    }
    let mut decoder = Decoder {
        graph: &mut logical.graph,
        definers,
        made: BTreeMap::new(),
        wanted: Wanted::new(),
        slots: BTreeMap::new(),
    };
    for derivation in logical.derivations.iter().rev() {
        derivation.roots.iter().for_each(|root| decoder.export(derivation.id, *root));
        let relations = decoder.graph.order(derivation.roots.iter().copied());
        relations
            .iter()
            .for_each(|id| decoder.rewrite(*id, |decoder, scalar| _ = decoder.use_slot(scalar)));
        let decoded = std::mem::take(&mut decoder.slots);
        // A guard against integers that are too large can look at a slot that is there anyway.
        for id in relations {
            decoder.graph[id].rewrite(&mut |scalar| {
                if let Scalar::Call(Function::Bindable(_), field) = scalar {
                    field[0] = field[0].clone().substituted(&decoded);
                }
            });
        }
    }
}

fn is_worth_decoding(binding: &Binding) -> bool {
    !binding.only_unquotes() && binding.facts.types.overlaps(Types::SCALAR - Types::NULL)
}

struct Decoder<'g> {
    graph: &'g mut Graph,
    /// The `Get` and the `Rename`s that define each column of a collection's rows. There are several
    /// where one use of the rows has been shared, and another has not.
    definers: BTreeMap<ColumnId, Vec<RelId>>,
    made: BTreeMap<(ColumnId, Coercion), ColumnId>,
    wanted: Wanted,
    /// The column that has each of a derivation's members decoded.
    slots: BTreeMap<ColumnId, Scalar>,
}

impl Decoder<'_> {
    fn rewrite(&mut self, id: RelId, mut change: impl FnMut(&mut Self, &mut Scalar)) {
        let mut rel = self.graph[id].clone();
        rel.rewrite(&mut |scalar| change(self, scalar));
        // Only a relation without expressions has been given a column meanwhile.
        if !matches!(rel, Rel::Get { .. } | Rel::Rename { .. }) {
            self.graph[id] = rel;
        }
    }

    /// If `scalar` decodes a member of a collection, has it use a slot instead.
    fn use_slot(&mut self, scalar: &mut Scalar) -> Option<()> {
        let Scalar::Call(function, arguments) = scalar else { return None };
        let coercion = match function {
            Function::Bind(binding) | Function::BindJson(binding) if is_worth_decoding(binding) => {
                binding.coercion
            }
            Function::Decode(coercion) => *coercion,
            _ => return None,
        };
        let field = arguments[0].column()?;
        let slot = Scalar::Column(self.decoded(field, coercion)?);
        match function {
            Function::Decode(_) => *scalar = slot,
            _ => arguments[0] = slot,
        }
        Some(())
    }

    /// The column that holds `field` decoded, if that is a member of a collection.
    fn decoded(&mut self, field: ColumnId, coercion: Coercion) -> Option<ColumnId> {
        let definers = self.definers.get(&field)?.clone();
        // A live row's `_meta` is edited as text.
        let Some(Attribute::Member(name)) = self.graph.columns[field].attribute.clone() else {
            return None;
        };
        (name != "_meta").then_some(())?;
        let (attribute, made) = (
            Attribute::Decoded(name.clone(), coercion),
            self.made.get(&(field, coercion)).copied(),
        );
        let get = definers.iter().find_map(|id| match self.graph[*id] {
            Rel::Get { collection, view, .. } => Some((*id, (collection, view))),
            _ => None,
        });
        let slot = match (made, get) {
            (Some(slot), _) => slot,
            (None, Some((get, read))) => {
                self.wanted.entry(read).or_default().insert((name, coercion));
                self.graph.attribute(get, attribute, field)
            }
            (None, None) => {
                let column =
                    Column { attribute: Some(attribute), ..self.graph.columns[field].clone() };
                self.graph.columns.add_column(column)
            }
        };
        // The guards that look for a slot are those of the derivation in hand.
        let is_new = self.slots.insert(field, slot.into()) != Some(slot.into());
        self.made.insert((field, coercion), slot);
        for id in definers.into_iter().filter(|_| is_new) {
            let Rel::Rename { columns, .. } = &self.graph[id] else { continue };
            let old = self.decoded(columns[&field], coercion)?;
            if let Rel::Rename { columns, .. } = &mut self.graph[id] {
                columns.insert(slot, old);
            }
        }
        Some(slot)
    }

    /// If `root` is an export of derivation `id`, adds the decoded members that its readers want.
    fn export(&mut self, id: CollectionId, root: RelId) {
        let Rel::Export { input, view, mut attributes } = self.graph[root].clone() else { return };
        for (name, coercion) in self.wanted.remove(&(id, view)).into_iter().flatten() {
            let (member, column) =
                (attributes[&Attribute::Member(name.clone())], self.graph.columns.add(&name));
            if let Rel::Project { branches, columns, .. } = &mut self.graph[input]
                && let Some(place) = columns.iter().position(|each| *each == member)
            {
                columns.push(column);
                for Query { outputs, .. } in branches {
                    outputs.push(outputs[place].clone().apply(Function::Decode(coercion)));
                }
            }
            attributes.insert(Attribute::Decoded(name, coercion), column);
        }
        self.graph[root] = Rel::Export { input, view, attributes };
    }
}
