//! Shows how a run is doing: as a status line, and to Prometheus.

use std::io::IsTerminal;
use std::sync::Arc;
use std::time::Duration;

use indicatif::{DecimalBytes, HumanCount};
use tiny_http::{Header, Response, Server};

use super::{Measurement, Peer, Tally, Watch};
use crate::error::{Error, Result, tell};
use crate::semantics::clock::{self, Clock, TICKS_PER_SECOND};

/// Redraws the line on a terminal, and elsewhere writes one a minute while something happens.
pub fn show_status(watch: Arc<Watch>) {
    let on_terminal = std::io::stderr().is_terminal();
    let period = Duration::from_millis(if on_terminal { 250 } else { 60_000 });
    std::thread::spawn(move || {
        let mut shown = String::new();
        while !watch.rest(period) {
            let line = status(&mut watch.tally());
            match on_terminal {
                true => crate::run::terminal::set_message(&line),
                false if line != shown => tell(&line),
                false => {}
            }
            shown = line;
        }
    });
}

fn status(tally: &mut Tally) -> String {
    let outages = tally.outages.iter().filter_map(|(peer, since)| {
        let since = since.map(|since| since - since % TICKS_PER_SECOND)?;
        Some(format!("{peer} is down since {}", clock::to_rfc3339(since)))
    });
    let working = || if tally.is_caught_up { "following" } else { "catching up" }.into();
    let condition = outages.reduce(|all, next| format!("{all}, {next}")).unwrap_or_else(working);
    format!(
        "{condition}: {} events in {} commits, {:.1} s behind, {} of state",
        HumanCount(tally.events),
        HumanCount(tally.commits),
        tally.lag(),
        DecimalBytes(tally.state_bytes)
    )
}

pub fn serve(watch: Arc<Watch>, address: &str) -> Result<()> {
    let server = Server::http(address).map_err(|cause| {
        Error::new(format!("cannot serve metrics at `{address}`: {cause}"))
            .hint("give a free HOST:PORT, such as 127.0.0.1:9464")
    })?;
    std::thread::spawn(move || {
        let format = Header::from_bytes("Content-Type", "text/plain; version=0.0.4");
        for request in server.incoming_requests() {
            let mut response = Response::from_string(exposition(&mut watch.tally()));
            format.iter().for_each(|header| response.add_header(header.clone()));
            drop(request.respond(response));
        }
    });
    Ok(())
}

fn labels(pairs: &[(&str, &str)]) -> String {
    let escaped =
        |value: &str| value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    let pairs: Vec<_> =
        pairs.iter().map(|(name, value)| format!("{name}=\"{}\"", escaped(value))).collect();
    format!("{{{}}}", pairs.join(","))
}

fn label(name: &str, value: &str) -> String {
    labels(&[(name, value)])
}

fn exposition(tally: &mut Tally) -> String {
    let plain = |value: f64| vec![(String::new(), value)];
    let rows = tally
        .destinations
        .iter()
        .map(|(name, delivered)| (label("destination", name), delivered.rows as f64));
    let (mut sources, mut destinations) = (Vec::new(), Vec::new());
    for (peer, since) in &tally.outages {
        match peer {
            Peer::Source(name) => sources.push((label("capture", name), *since)),
            Peer::Destination(name) => destinations.push((label("destination", name), *since)),
        }
    }
    let is_caught_up = tally.is_caught_up && sources.iter().all(|(_, since)| since.is_none());
    let up = |peers: &[(String, Option<Clock>)]| {
        peers.iter().map(|(label, since)| (label.clone(), f64::from(since.is_none()))).collect()
    };
    let down_since = |peers: &[(String, Option<Clock>)]| {
        peers
            .iter()
            .map(|(label, since)| (label.clone(), (since.unwrap_or(0) / TICKS_PER_SECOND) as f64))
            .collect()
    };
    let measurements = tally.measurements();
    let of_operators = |figure: fn(&Measurement) -> f64| {
        let sample = |each: &Measurement| {
            let operator = each.operator.to_string();
            let names = [
                ("collection", &each.collection[..]),
                ("operator", &operator),
                ("kind", &each.kind),
            ];
            (labels(&names), figure(each))
        };
        measurements.iter().map(sample).collect()
    };
    let metrics = [
        ("source_up", "Whether a capture can reach its server", up(&sources)),
        ("source_down_since_seconds", "Unix time since when it cannot, or 0", down_since(&sources)),
        ("destination_up", "Whether the last write to a destination reached it", up(&destinations)),
        (
            "destination_down_since_seconds",
            "Unix time since when none has, or 0",
            down_since(&destinations),
        ),
        ("rows_written_total", "Changes written to a destination", rows.collect()),
        ("events_total", "Documents taken in by this run", plain(tally.events as f64)),
        ("commits_total", "Commits made by this run", plain(tally.commits as f64)),
        (
            "retries_total",
            "Times that a source or a destination was tried again",
            plain(tally.retries as f64),
        ),
        (
            "lag_seconds",
            "Age of the oldest captured change that a destination lacks",
            plain(tally.lag()),
        ),
        (
            "caught_up",
            "Whether the captures are up, and have reached the time that the run began",
            plain(is_caught_up.into()),
        ),
        ("state_bytes", "Size of the stored input", plain(tally.state_bytes as f64)),
        (
            "operator_rows_in_total",
            "Updates that an operator has taken",
            of_operators(|each| each.rows_in as f64),
        ),
        (
            "operator_rows_out_total",
            "Updates that it has given",
            of_operators(|each| each.rows_out as f64),
        ),
        (
            "operator_seconds_total",
            "Time that it has run, on all workers",
            of_operators(|each| each.seconds),
        ),
        (
            "operator_state_bytes",
            "Bytes that it holds between commits, in memory or on disk",
            of_operators(|each| each.state_bytes as f64),
        ),
    ];
    let family = |(name, help, samples): (&str, &str, Vec<(String, f64)>)| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let samples: String = samples
            .iter()
            .map(|(labels, value)| format!("flowc_{name}{labels} {value}\n"))
            .collect();
        format!("# HELP flowc_{name} {help}\n# TYPE flowc_{name} {kind}\n{samples}")
    };
    metrics.into_iter().map(family).collect()
}
