//! What the catalog says of the derivation that is being lowered.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use flowc_runtime::spec::dataflow::View;
use flowc_runtime::spec::{Collection, CollectionId, Kind, Transform};
use flowc_runtime::sql::Context;

use crate::catalog::{self, Catalog, Table};
use crate::ir::{Attribute, Scalar};
use crate::rel::OnFailure;
use crate::simplify;

/// The attributes that later derivations may read from a collection's rows and from its documents.
#[derive(Default)]
pub struct Readers {
    pub rows: Option<BTreeSet<Attribute>>,
    pub documents: Option<BTreeSet<Attribute>>,
}

impl Readers {
    pub fn add(&mut self, view: View, attributes: impl Iterator<Item = Attribute>) {
        let known = if view == View::Rows { &mut self.rows } else { &mut self.documents };
        known.get_or_insert_default().extend(attributes);
    }

    pub fn exist(&self) -> bool {
        self.rows.is_some() || self.documents.is_some()
    }
}

#[derive(Clone, Copy)]
pub struct Derivation<'a> {
    pub catalog: &'a Catalog,
    pub id: CollectionId,
    /// Evaluates constant expressions.
    pub constants: &'a Context,
    pub readers: &'a Readers,
    pub on_failure: OnFailure,
}

impl<'a> Derivation<'a> {
    pub fn collection(&self) -> &'a Collection {
        &self.catalog.pipeline.collections[self.id]
    }

    pub fn is_table(&self) -> bool {
        self.collection().kind == Kind::Table
    }

    pub fn transforms(&self) -> &'a [Transform] {
        self.collection().transforms()
    }

    pub fn transform(&self, transform: usize) -> &'a Transform {
        &self.transforms()[transform]
    }

    pub fn source(&self, transform: usize) -> &'a Collection {
        &self.catalog.pipeline.collections[self.transform(transform).source]
    }

    /// The tables that its migrations make.
    pub fn tables(&self) -> &'a [Table] {
        self.catalog.collections[self.id].derive.as_ref().map_or(&[], |derive| &derive.tables)
    }

    /// What SQLite has said of each statement.
    pub fn checked_statements(&self) -> impl Iterator<Item = &'a catalog::Statement> + use<'a> {
        self.catalog.transforms(self.id).iter().flat_map(|transform| &transform.lambda.statements)
    }

    pub fn redacts(&self) -> bool {
        self.collection().derivation.as_ref().is_some_and(|own| own.redact_salt.is_some())
    }

    /// The rank of a transform's reads among those of a table derivation: all of a lower rank come first.
    pub fn rank(&self, transform: usize) -> usize {
        let class = |transform: &Transform| (Reverse(transform.priority), !transform.loader);
        let own = class(self.transform(transform));
        self.transforms().iter().filter(|other| class(other) < own).count()
    }

    /// Whether a log derivation's reads need putting in an order other than their arrival.
    pub fn is_sequenced(&self) -> bool {
        let collection = self.collection();
        let passes_clocks_on = collection.needs_clock && self.readers.documents.is_some();
        !self.is_table()
            && (collection.has_delay() || collection.has_priorities() || passes_clocks_on)
    }

    pub fn folded(&self, scalar: Scalar) -> Scalar {
        simplify::folded(scalar, self.constants)
    }
}
