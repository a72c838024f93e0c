//! A collection as the table that a view's query reads.

use flowc_runtime::json::{Pointer, Types};
use flowc_runtime::lambda::view::WITH_HIDDEN_COLUMNS;
use flowc_runtime::spec::{Coercion, CollectionId, Parameter};
use flowc_runtime::sql::{Affinity, Collation};

use super::ONLY_KEY;
use super::query::Words;
use crate::catalog::collection::{PUBLISHED_AT, field_name};
use crate::catalog::parameters::as_text;
use crate::catalog::{Catalog, Definition, Table, TableColumn, quoted};
use crate::diagnostic::Span;
use crate::infer::{self, FieldType};

pub struct InputColumn {
    pub name: String,
    pub parameter: Parameter,
    field: FieldType,
    affinity: Affinity,
    is_hidden: bool,
    /// Another field whose name is the same to SQL, which ignores case.
    pub namesake: Option<String>,
}

pub struct Input {
    pub id: CollectionId,
    pub name: String,
    /// Where the query first names it.
    pub span: Span,
    pub columns: Vec<InputColumn>,
    /// True if documents may have fields that the schema does not declare.
    pub is_open: bool,
    is_table: bool,
}

/// The type and the affinity of the values that a parameter binds.
fn bound_as(definition: &Definition, parameter: &Parameter) -> (FieldType, Affinity) {
    let (field, coercion) = match parameter {
        Parameter::Field(field, coercion) => (field, *coercion),
        Parameter::PublishedAt => return ((Types::STRING | Types::NULL).into(), Affinity::Text),
        Parameter::Constant(value) => return (Types::of(value).into(), Affinity::Blob),
    };
    let Some((shape, is_required)) = definition.read.shape.locate(&field.pointer) else {
        return (Types::ANY.into(), Affinity::Blob);
    };
    let absent = field
        .default
        .as_ref()
        .map_or(if is_required { Types::NONE } else { Types::NULL }, Types::of);
    let items = shape
        .tuple
        .iter()
        .fold(shape.items.as_ref().map_or(Types::ANY, |rest| rest.types), |all, item| {
            all | item.types
        });
    let declared = FieldType::new(
        shape.types | absent,
        shape.format.filter(|_| field.default.is_none()),
        items,
    );
    let texts = Types::STRING | Types::ARRAY | Types::OBJECT;
    match coercion {
        Coercion::Real if declared.types.overlaps(Types::STRING) => {
            let affinity = if declared.is(Types::STRING) { Affinity::Real } else { Affinity::Blob };
            (((declared.types - Types::STRING) | Types::NUMBER | Types::NULL).into(), affinity)
        }
        // An integer that is too long for SQLite stays text.
        Coercion::Integer if declared.types.overlaps(Types::STRING) => {
            (declared | Types::INTEGER.into(), Affinity::Blob)
        }
        _ if declared.is(Types::NULL) => (declared, Affinity::Blob),
        Coercion::Base64 => (Types::ANY.into(), Affinity::Blob),
        _ if declared.is(Types::INTEGER | Types::BOOLEAN) => (declared, Affinity::Integer),
        _ => (declared, if declared.is(texts) { Affinity::Text } else { Affinity::Blob }),
    }
}

impl Input {
    pub fn new(
        catalog: &Catalog,
        id: CollectionId,
        is_table: bool,
        span: Span,
        words: &Words,
    ) -> Input {
        let definition = &catalog.collections[id].definition;
        let mut input = Input {
            id,
            name: definition.name.clone(),
            span,
            columns: Vec::new(),
            is_open: definition.read.open,
            is_table,
        };
        let is_own = |name: &str| {
            matches!(name, "flow_document" | "flow_published_at" | Definition::WHOLE | ONLY_KEY)
        };
        for (name, pointer) in definition.projections.iter().filter(|(name, _)| !is_own(name)) {
            match &pointer.0[..] {
                _ if *name != field_name(pointer) => {
                    input.add(catalog, name, pointer.clone(), words)
                }
                [member] if !member.contains('\0') => {
                    input.add(catalog, member, pointer.clone(), words)
                }
                _ => {}
            }
        }
        // SQLite has no table without columns.
        let visible = input.columns.len();
        for (name, pointer) in [
            ("flow_document", Pointer::default()),
            ("flow_published_at", Pointer::of(PUBLISHED_AT)),
        ] {
            if words.mention(name).is_some() || input.columns.is_empty() {
                input.add(catalog, name, pointer, words);
            }
        }
        input.columns[visible..]
            .iter_mut()
            .for_each(|column| column.is_hidden = words.take_all_columns());
        input
    }

    pub fn add(&mut self, catalog: &Catalog, name: &str, pointer: Pointer, words: &Words) {
        if let Some(earlier) =
            self.columns.iter_mut().find(|own| own.name.eq_ignore_ascii_case(name))
        {
            earlier.namesake = Some(name.to_owned()).filter(|name| *name != earlier.name);
            return;
        }
        let parameter = catalog.parameter(self.id, self.is_table, pointer);
        let parameter = if words.decimal_uses(name).all(|(_, is_decimal)| is_decimal)
            && words.mention(name).is_some()
        {
            as_text(parameter)
        } else {
            parameter
        };
        let (field, affinity) = bound_as(&catalog.collections[self.id].definition, &parameter);
        self.columns.push(InputColumn {
            name: name.to_owned(),
            parameter,
            field,
            affinity,
            is_hidden: false,
            namesake: None,
        });
    }

    /// The statement that makes its table.
    pub fn create(&self) -> String {
        let columns = self.columns.iter().map(|column| {
            let declared = if column.affinity == Affinity::Blob {
                String::new()
            } else {
                format!(" {:?}", column.affinity).to_uppercase()
            };
            format!(
                "{}{declared}{}",
                quoted(&column.name),
                if column.is_hidden { " HIDDEN" } else { "" }
            )
        });
        let (name, columns) = (quoted(&self.name), Vec::from_iter(columns).join(", "));
        match self.columns.iter().any(|column| column.is_hidden) {
            true => format!("CREATE VIRTUAL TABLE {name} USING {WITH_HIDDEN_COLUMNS} ({columns});"),
            false => format!("CREATE TABLE {name} ({columns});"),
        }
    }

    pub fn table(&self) -> Table {
        let column = |own: &InputColumn| TableColumn {
            name: own.name.to_ascii_lowercase(),
            affinity: own.affinity,
            collation: Collation::Binary,
            not_null: false,
            default: None,
            strict_type: None,
            is_hidden: own.is_hidden,
        };
        Table::plain(&self.name, self.columns.iter().map(column).collect())
    }

    pub fn facts(&self, catalog: &Catalog) -> infer::Input {
        let place = |pointer: &Pointer| {
            self.columns.iter().position(|own| matches!(&own.parameter, Parameter::Field(field, _) if field.pointer == *pointer))
        };
        let parts = catalog.collections[self.id]
            .definition
            .key
            .iter()
            .map(|part| &part.field.pointer)
            .filter(|pointer| !pointer.is(&[ONLY_KEY]));
        let key: Option<Vec<_>> = parts.map(place).collect();
        let is_faithful = |column: &InputColumn| {
            matches!(column.parameter, Parameter::Field(_, Coercion::None))
                && [Types::BOOLEAN, Types::NUMBER, Types::STRING]
                    .iter()
                    .any(|types| column.field.is(*types))
        };
        infer::Input {
            columns: self.columns.iter().map(|column| (column.field, column.affinity)).collect(),
            is_key_faithful: key.iter().flatten().all(|part| is_faithful(&self.columns[*part])),
            key: key.filter(|_| self.is_table),
        }
    }
}
