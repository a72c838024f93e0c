//! A seeded log that is unlike banking: integer keys, wide rows of numbers, and no updates.

use std::fmt::Write as _;
use std::io::{self, Write};

use rand::prelude::*;

use crate::fixture::{Fixture, Shape};

const CHANNELS: usize = 40;

pub fn generate(shape: Shape, out: &mut dyn Write) -> io::Result<()> {
    let (mut fixture, mut channels) = (Fixture::new(shape, out), String::new());
    for reading in 0..shape.events {
        channels.clear();
        for channel in 0..CHANNELS {
            let value: i32 = fixture.rng.random_range(-20_000..100_000);
            write!(channels, r#""c{channel:02}":{value},"#).map_err(io::Error::other)?;
        }
        let (sensor, second) = (fixture.rng.random_range(0..2000), reading / 10);
        let members =
            format_args!(r#"{channels}"id":{reading},"second":{second},"sensor":{sensor}"#);
        fixture.write(format_args!("plant/readings"), members)?;
    }
    Ok(())
}
