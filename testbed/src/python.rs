//! What comes as Python packages: ClickHouse's own engine, a stand-in for Snowflake, DuckDB and Deno.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{PASSWORD, Running, Sql, free_port, run, serve};

fn here() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// The Python of a private environment that has what `server` needs.
fn provide(server: &str) -> Result<PathBuf> {
    let folder = here().with_file_name("target").join("testbed").join(server);
    let (wanted, installed) =
        (here().join(format!("requirements-{server}.txt")), folder.join("installed"));
    std::fs::create_dir_all(&folder)?;
    let lock = std::fs::File::create(folder.join("lock"))?;
    lock.lock()?;
    if std::fs::read(&installed).ok() != Some(std::fs::read(&wanted)?) {
        run(Command::new("python3").args(["-m", "venv"]).arg(&folder))?;
        run(Command::new(folder.join("bin/pip"))
            .args(["install", "--quiet", "--requirement"])
            .arg(&wanted))?;
        std::fs::copy(wanted, installed)?;
    }
    Ok(folder.join("bin/python"))
}

/// Deno, from its makers' package.
pub fn deno() -> Result<PathBuf> {
    Ok(provide("deno")?.with_file_name("deno"))
}

/// DuckDB, working in a folder.
pub struct DuckDb(pub PathBuf);

impl DuckDb {
    pub fn provide() -> Result<PathBuf> {
        provide("duckdb")
    }
}

impl Sql for DuckDb {
    fn try_rows(&self, sql: &str) -> Result<Vec<String>> {
        const SCRIPT: &str = "import duckdb, json, sys; \
            print(json.dumps(duckdb.execute(sys.argv[1]).fetchall(), default=str))";
        let rows =
            run(Command::new(DuckDb::provide()?).args(["-c", SCRIPT, sql]).current_dir(&self.0))?;
        Ok(serde_json::from_str::<Vec<Value>>(&rows)?.iter().map(line).collect())
    }
}

fn post(url: &str, header: (&str, &str), body: &str) -> Result<String> {
    let request = ureq::post(url).config().http_status_as_error(false).proxy(None).build();
    let mut response = request.header(header.0, header.1).send(body)?;
    let text = response.body_mut().with_config().limit(u64::MAX).read_to_string()?;
    ensure!(response.status().is_success(), "{text}");
    Ok(text)
}

fn line(row: &Value) -> String {
    let text = |value: &Value| {
        value.as_str().map_or_else(
            || if value.is_null() { String::new() } else { value.to_string() },
            str::to_owned,
        )
    };
    Vec::from_iter(row.as_array().into_iter().flatten().map(text)).join("|")
}

pub struct ClickHouse {
    running: Option<Running>,
    folder: TempDir,
    pub port: u16,
}

impl ClickHouse {
    pub fn provide() -> Result<PathBuf> {
        provide("clickhouse")
    }

    pub fn new() -> Result<ClickHouse> {
        let mut server = ClickHouse {
            running: None,
            folder: TempDir::with_prefix("flowc-clickhouse-")?,
            port: free_port(),
        };
        server.start()?;
        Ok(server)
    }

    pub fn start(&mut self) -> Result<()> {
        let mut front = Command::new(ClickHouse::provide()?);
        front
            .arg(here().join("clickhouse_front.py"))
            .arg(self.folder.path())
            .args([&self.port.to_string(), PASSWORD]);
        self.running = Some(serve(&mut front, self.port)?);
        self.try_rows("CREATE DATABASE IF NOT EXISTS flow").map(drop)
    }

    /// Has the next statement with these `words` run, but time out.
    pub fn lose_answer(&self, words: &str) {
        self.sql(&format!("LOSE {words}"));
    }

    pub fn kill(&mut self) {
        self.running = None;
    }

    pub fn config(&self) -> Value {
        let credentials =
            json!({"auth_type": "user_password", "username": "default", "password": PASSWORD});
        json!({
            "address": format!("127.0.0.1:{}", self.port),
            "database": "flow",
            "credentials": credentials,
            "advanced": {"sslmode": "disable"},
        })
    }
}

impl Sql for ClickHouse {
    fn try_rows(&self, sql: &str) -> Result<Vec<String>> {
        let rows = post(
            &format!("http://127.0.0.1:{}/?default_format=JSONCompactEachRow", self.port),
            ("X-ClickHouse-Key", PASSWORD),
            sql,
        )?;
        rows.lines().map(|row| Ok(line(&serde_json::from_str(row)?))).collect()
    }
}

pub struct Snowflake {
    _running: Running,
    pub url: String,
    port: u16,
}

impl Snowflake {
    pub fn provide() -> Result<PathBuf> {
        provide("snowflake")
    }

    pub fn new() -> Result<Snowflake> {
        let port = free_port();
        let running = serve(
            Command::new(Snowflake::provide()?)
                .arg(here().join("snowflake_front.py"))
                .arg(port.to_string()),
            port,
        )?;
        Ok(Snowflake { _running: running, url: format!("http://127.0.0.1:{port}"), port })
    }

    /// Of the statements with these `words`, refuses the one that follows `after` others. A `code` of
    /// three digits is a status of HTTP.
    pub fn refuse(&self, words: &str, after: usize, code: &str) -> Result<()> {
        self.control(json!({"refuse": [words, after, code]})).map(drop)
    }

    /// Those that have run since this was last asked.
    pub fn statements(&self) -> Result<Vec<String>> {
        Ok(serde_json::from_str(&self.control(json!({}))?)?)
    }

    fn control(&self, request: Value) -> Result<String> {
        let kind = ("Content-Type", "application/json");
        post(&format!("{}/control", self.url), kind, &request.to_string())
    }

    /// With a new key, which the stand-in does not check.
    pub fn config(&self) -> Result<Value> {
        const KEY: &str = "from cryptography.hazmat.primitives import serialization as s; \
            from cryptography.hazmat.primitives.asymmetric import rsa; \
            print(rsa.generate_private_key(65537, 2048).private_bytes(s.Encoding.PEM, \
            s.PrivateFormat.PKCS8, s.NoEncryption()).decode())";
        let key = run(Command::new(Snowflake::provide()?).args(["-c", KEY]))?;
        let credentials = json!({"auth_type": "jwt", "user": "flow", "private_key": key});
        Ok(json!({
            "host": format!("127.0.0.1:{}", self.port),
            "account": "test",
            "database": "flow",
            "schema": "public",
            "credentials": credentials,
        }))
    }
}

impl Sql for Snowflake {
    fn try_rows(&self, sql: &str) -> Result<Vec<String>> {
        let ask = |path: &str, token: &str, body: Value| -> Result<Value> {
            let authorization = format!("Snowflake Token=\"{token}\"");
            let answer: Value = serde_json::from_str(&post(
                &format!("{}{path}", self.url),
                ("Authorization", &authorization),
                &body.to_string(),
            )?)?;
            ensure!(answer["success"] == true, "{}", answer["message"]);
            Ok(answer["data"].clone())
        };
        let session = ask(
            "/session/v1/login-request?databaseName=flow&schemaName=public",
            "",
            json!({"data": {"SESSION_PARAMETERS": {}}}),
        )?;
        let answer = ask(
            "/queries/v1/query-request",
            session["token"].as_str().unwrap_or_default(),
            json!({"sqlText": sql}),
        )?;
        Ok(answer["rowset"].as_array().into_iter().flatten().map(line).collect())
    }
}
