//! Which settings of Estuary's connectors flowc follows. It warns of all others.

use flowc_runtime::spec::task::Connector;
use serde_json::Value;

use super::config::FEATURE_FLAGS;

/// The settings that one object of a spec may have, by their paths.
pub struct Settings {
    /// The settings that flowc follows, refuses elsewhere, or does not need.
    followed: Vec<&'static str>,
    /// Those that it follows only if they have this value, each with what it does instead.
    fixed: Vec<(&'static str, Value, &'static str)>,
}

/// A setting that flowc ignores.
pub struct Ignored {
    pub path: Vec<String>,
    /// What flowc does instead, if it knows the setting.
    pub instead: Option<&'static str>,
}

fn paths(lists: &[&'static str]) -> Vec<&'static str> {
    lists.iter().flat_map(|list| list.split(' ')).collect()
}

impl Settings {
    /// The settings of an endpoint's `config`.
    pub fn of_config(connector: Connector, is_capture: bool) -> Settings {
        const LOGIN: &str = "sops user password database networkTunnel credentials/auth_type \
            credentials/user credentials/username credentials/password";
        const TABLES: &str = "advanced/no_flow_document";
        let followed = paths(&match connector {
            Connector::Postgres if is_capture => vec![
                LOGIN,
                "address historyMode advanced/sslmode advanced/publicationName \
                 advanced/skip_backfills advanced/discover_schemas advanced/backfill_chunk_size \
                 advanced/source_tag advanced/min_backfill_xid advanced/feature_flags \
                 discoveryFilters/include_schemas discoveryFilters/exclude_schemas discoveryFilters/table_patterns",
            ],
            Connector::Postgres => {
                vec![LOGIN, TABLES, "address schema advanced/sslmode syncSchedule"]
            }
            Connector::ClickHouse => vec![LOGIN, TABLES, "address advanced/sslmode syncSchedule"],
            Connector::Snowflake => vec![
                LOGIN,
                TABLES,
                "host account schema warehouse role timestamp_type syncSchedule credentials/private_key credentials/privateKey",
            ],
            Connector::Sqlite => vec![TABLES],
        });
        let fixed = match is_capture {
            true => vec![
                (
                    "advanced/slotName",
                    Value::Null,
                    "flowc reads a slot of its own, which `slot` in flowc.toml can name",
                ),
                ("advanced/watermarksTable", Value::Null, "flowc needs no watermarks"),
                (
                    "advanced/read_only_capture",
                    true.into(),
                    "flowc never writes to a captured database's tables",
                ),
            ],
            false => {
                vec![("hardDelete", true.into(), "flowc always deletes a row that is taken back")]
            }
        };
        Settings { followed, fixed }
    }

    /// The settings of a binding's `resource`.
    pub fn of_resource(connector: Connector, is_capture: bool) -> Settings {
        let followed = paths(&[
            "_meta",
            match connector {
                _ if is_capture => "namespace stream mode advanced/additional_backfill_filter",
                Connector::Postgres => "table schema delta_updates additional_table_create_sql",
                Connector::Snowflake => {
                    "table schema delta_updates clustering/enabled clustering/fields"
                }
                Connector::ClickHouse => "table delta_updates partition_by",
                Connector::Sqlite => "table delta_updates",
            },
        ]);
        let older = ("syncMode", "incremental".into(), "flowc always follows changes");
        Settings { followed, fixed: Vec::from_iter(is_capture.then_some(older)) }
    }

    /// The settings of a field under `fields.require`.
    pub fn of_field() -> Settings {
        let ddl = ("DDL", Value::Null, "flowc chooses a column's type from the field's schema");
        Settings { followed: vec!["castToString"], fixed: vec![ddl] }
    }

    /// The settings to suggest when an unknown one is used.
    pub fn listed(&self) -> Vec<&'static str> {
        let is_special = |path: &str| {
            ["sops", "_meta", "networkTunnel", "advanced/min_backfill_xid"].contains(&path)
                || path.starts_with("credentials/")
        };
        self.followed.iter().copied().filter(|path| !is_special(path)).collect()
    }

    /// The settings within `object` that have no effect.
    pub fn ignored(&self, object: &Value) -> Vec<Ignored> {
        let mut found = Vec::new();
        self.search(object, &[], &mut found);
        found
    }

    fn search(&self, object: &Value, at: &[String], found: &mut Vec<Ignored>) {
        for (name, value) in object
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(_, value)| !value.is_null() && **value != "")
        {
            let path = [at, std::slice::from_ref(name)].concat();
            let spelled = path.join("/");
            let spelled = spelled.trim_end_matches("_sops");
            match self.fixed.iter().find(|(known, ..)| *known == spelled) {
                Some((_, followed, instead)) => found.extend(
                    (followed != value).then_some(Ignored { path, instead: Some(instead) }),
                ),
                None if spelled == "advanced/feature_flags" && self.followed.contains(&spelled) => {
                    let is_known =
                        |flag: &str| FEATURE_FLAGS.contains(&flag.trim().trim_start_matches("no_"));
                    let instead = Some(
                        "of these, flowc follows only no_date_as_date, no_time_as_time and no_flatten_arrays",
                    );
                    found.extend(
                        (!value.as_str().unwrap_or_default().split(',').all(is_known))
                            .then_some(Ignored { path, instead }),
                    )
                }
                None if self.followed.contains(&spelled) => {}
                None if value.is_object() => self.search(value, &path, found),
                None => found.push(Ignored { path, instead: None }),
            }
        }
    }
}
