//! Which settings of Estuary's connectors flowc follows. It warns of all others.

use flowc_runtime::spec::task::Connector;
use serde_json::Value;

/// The settings that one object of a spec may have, by their paths.
pub struct Settings {
    /// Those that flowc follows, refuses elsewhere, or has no need of to do the same.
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
    /// Of an endpoint's `config`.
    pub fn of_config(connector: Connector, is_capture: bool) -> Settings {
        const LOGIN: &str = "sops user password database networkTunnel credentials/auth_type \
            credentials/user credentials/username credentials/password";
        const TABLES: &str = "advanced/no_flow_document";
        let followed = paths(&match connector {
            Connector::Postgres if is_capture => vec![
                LOGIN,
                "address historyMode advanced/sslmode advanced/publicationName \
                 advanced/skip_backfills advanced/discover_schemas",
            ],
            Connector::Postgres => vec![LOGIN, TABLES, "address schema advanced/sslmode"],
            Connector::ClickHouse => vec![LOGIN, TABLES, "address advanced/sslmode"],
            Connector::Snowflake => vec![
                LOGIN,
                TABLES,
                "host account schema warehouse role timestamp_type credentials/private_key credentials/privateKey",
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
            false => vec![
                ("hardDelete", true.into(), "flowc always deletes a row that is taken back"),
                (
                    "syncSchedule",
                    Value::Null,
                    "flowc writes as changes come; `--once` on a timer writes less often",
                ),
            ],
        };
        Settings { followed, fixed }
    }

    /// Of a binding's `resource`.
    pub fn of_resource(connector: Connector, is_capture: bool) -> Settings {
        let followed = paths(&[
            "_meta",
            match connector {
                _ if is_capture => "namespace stream mode",
                Connector::Postgres => "table schema delta_updates additional_table_create_sql",
                Connector::Snowflake => "table schema delta_updates",
                Connector::ClickHouse | Connector::Sqlite => "table delta_updates",
            },
        ]);
        let older = ("syncMode", "incremental".into(), "flowc always follows changes");
        Settings { followed, fixed: Vec::from_iter(is_capture.then_some(older)) }
    }

    /// Of a field under `fields.require`.
    pub fn of_field() -> Settings {
        let ddl = ("DDL", Value::Null, "flowc chooses a column's type from the field's schema");
        Settings { followed: vec!["castToString"], fixed: vec![ddl] }
    }

    /// Those to offer to someone who has written another.
    pub fn listed(&self) -> Vec<&'static str> {
        let is_special = |path: &str| {
            ["sops", "_meta", "networkTunnel"].contains(&path) || path.starts_with("credentials/")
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
                None if self.followed.contains(&spelled) => {}
                None if value.is_object() => self.search(value, &path, found),
                None => found.push(Ignored { path, instead: None }),
            }
        }
    }
}
