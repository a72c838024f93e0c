//! Tells each capture which of its columns the results depend on, so that it can stop if one goes.

use std::collections::BTreeMap;

use flowc_runtime::json::Pointer;
use flowc_runtime::spec::task::{ColumnReader, Dependence};
use flowc_runtime::spec::{CollectionId, Field, Parameter, Transform};

use super::Catalog;

/// The fields that a transform names. The root stands for all.
fn fields_of(transform: &Transform) -> impl Iterator<Item = &Field> {
    let parameters = transform.statements.iter().flat_map(|statement| &statement.parameters);
    let bound = parameters.filter_map(|parameter| {
        if let Parameter::Field(field, _) = parameter { Some(field) } else { None }
    });
    bound.chain(
        transform
            .selector
            .include
            .iter()
            .chain(&transform.selector.exclude)
            .map(|(field, _)| field),
    )
}

impl Catalog {
    pub(super) fn name_readers(&mut self) {
        let mut captures = std::mem::take(&mut self.pipeline.tasks.captures);
        for table in captures.iter_mut().flat_map(|capture| &mut capture.bindings) {
            table.readers =
                self.find(&table.collection).map(|id| self.readers_of(id)).unwrap_or_default();
        }
        self.pipeline.tasks.captures = captures;
    }

    fn readers_of(&self, id: CollectionId) -> BTreeMap<String, ColumnReader> {
        let (source, declared) = (
            &self.pipeline.collections[id],
            &self.collections[id].definition.read.shape.properties,
        );
        let mut readers = BTreeMap::<String, ColumnReader>::new();
        for reader in &self.pipeline.collections {
            let tasks = &self.pipeline.tasks.materializations;
            let copier = tasks.iter().find(|task| {
                reader.is_internal && task.bindings.iter().any(|table| table.feed == reader.name)
            });
            let name = copier
                .map_or(if reader.is_internal { "--to" } else { &reader.name }, |task| &task.name);
            let mut add = |column: &String, dependence| {
                if column != "_meta"
                    && readers.get(column).is_none_or(|known| dependence < known.dependence)
                {
                    readers
                        .insert(column.clone(), ColumnReader { name: name.to_owned(), dependence });
                }
            };
            let whole = Field { pointer: Pointer::default(), default: None };
            let clock = source
                .clock
                .clone()
                .filter(|_| source.needs_clock && !reader.is_internal)
                .map(|pointer| Field { pointer, default: None });
            for transform in reader.transforms().iter().filter(|transform| transform.source == id) {
                for field in
                    fields_of(transform).chain(&clock).chain(reader.module().map(|_| &whole))
                {
                    match field.pointer.0.first() {
                        None if reader.is_internal => {
                            declared.keys().for_each(|column| add(column, Dependence::Copied))
                        }
                        None => declared.keys().for_each(|column| add(column, Dependence::Used)),
                        Some(column)
                            if declared.contains_key(column) && field.default.is_none() =>
                        {
                            add(column, Dependence::Required)
                        }
                        Some(column) => add(column, Dependence::Used),
                    }
                }
            }
        }
        readers
    }
}
