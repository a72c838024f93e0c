//! Times whole processes.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use wait4::Wait4;

use crate::fixture::COMMIT;

/// A contender is not run again once its runs have taken this many seconds.
const PATIENCE: f64 = 40.0;

#[derive(Clone, Copy)]
pub struct Cost {
    pub seconds: f64,
    /// The peak of resident memory.
    pub megabytes: f64,
}

/// The value that has this share of `values` below it.
pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[(values.len() as f64 * share) as usize]
}

/// Runs `command` with its output discarded, piping it the file `input` if there is one.
pub fn once(command: &mut Command, input: Option<&Path>) -> Result<Cost> {
    // On Linux a child's peak starts at its parent's, which making a large input has raised.
    drop(std::fs::write("/proc/self/clear_refs", "5"));
    let start = Instant::now();
    let child = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
    let mut child = child.with_context(|| format!("cannot run {command:?}"))?;
    if let (Some(mut pipe), Some(input)) = (child.stdin.take(), input) {
        io::copy(&mut File::open(input)?, &mut pipe)?;
    }
    let said = child.stderr.take().map(io::read_to_string).transpose()?.unwrap_or_default();
    let used = child.wait4()?;
    ensure!(used.status.success(), "{command:?} ended with {}:\n{said}", used.status);
    Ok(Cost { seconds: start.elapsed().as_secs_f64(), megabytes: used.rusage.maxrss as f64 / 1e6 })
}

/// The medians of contenders that take turns, so that a slow spell of the machine falls on all.
pub fn race<const N: usize>(rounds: u32, mut contenders: [Command; N]) -> Result<[Cost; N]> {
    let mut runs = [(); N].map(|()| Vec::<Cost>::new());
    for _ in 0..rounds {
        for (contender, runs) in contenders.iter_mut().zip(&mut runs) {
            if runs.iter().map(|run| run.seconds).sum::<f64>() < PATIENCE {
                runs.push(once(contender, None)?);
            }
        }
    }
    Ok(runs.map(|runs| Cost {
        seconds: quantile(runs.iter().map(|run| run.seconds), 0.5),
        megabytes: quantile(runs.iter().map(|run| run.megabytes), 0.5),
    }))
}

/// Pipes the `loaded` files to a run with `--changes`, and then the lines of each of `commits`. Gives
/// the seconds from writing each of those to reading the end of its changes, and all the changes if
/// it `keeps_changes`.
pub fn latencies(
    command: &mut Command,
    loaded: &[PathBuf],
    commits: &[String],
    keeps_changes: bool,
) -> Result<(Vec<f64>, String)> {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut input, output) = child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
    let (mut output, mut changes) = (BufReader::with_capacity(1 << 16, output), String::new());
    let mut await_commit = || loop {
        changes.truncate(if keeps_changes { usize::MAX } else { 0 });
        ensure!(output.read_line(&mut changes)? > 0, "the pipeline stopped early");
        if changes.ends_with(COMMIT) {
            return Ok(());
        }
    };

    let mut loaded_commits = 1;
    for file in loaded {
        let lines = BufReader::new(File::open(file)?).lines().map_while(Result::ok);
        loaded_commits += lines.filter(|line| line == COMMIT.trim_end()).count();
    }
    std::thread::scope(|scope| {
        scope.spawn(|| {
            loaded
                .iter()
                .try_for_each(|file| io::copy(&mut File::open(file)?, &mut input).map(drop))?;
            input.write_all(COMMIT.as_bytes())
        });
        (0..loaded_commits).try_for_each(|_| await_commit())
    })?;
    let time = |lines: &String| {
        let (commit, start) = (format!("{lines}{COMMIT}"), Instant::now());
        input.write_all(commit.as_bytes())?;
        await_commit().map(|()| start.elapsed().as_secs_f64())
    };
    let seconds = commits.iter().map(time).collect::<Result<_>>()?;
    drop(input);
    child.wait()?;
    Ok((seconds, changes))
}

#[cfg(test)]
mod tests {
    #[test]
    fn quantiles_go_by_rank() {
        assert_eq!(super::quantile([9.0, 1.0, 2.0], 0.5), 2.0);
        assert_eq!(super::quantile((0..200).rev().map(f64::from), 0.99), 198.0);
    }
}
