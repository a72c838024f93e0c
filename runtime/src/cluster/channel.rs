//! Messages between two processes, each a length and then its bincode.

use std::io::{Read, Write};
use std::sync::{Arc, Mutex};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Socket;
use crate::error::{Error, Result};
use crate::run::mutex::lock;

pub struct Channel {
    socket: Socket,
    buffer: Vec<u8>,
    /// What any failure of the connection is reported as.
    lost: Error,
}

impl Channel {
    pub(super) fn new(socket: Socket, lost: Error) -> Channel {
        Channel { socket, buffer: Vec::new(), lost }
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.buffer.clear();
        self.buffer.extend(0_u64.to_le_bytes());
        bincode::serialize_into(&mut self.buffer, message).expect("it can be written to memory");
        let (length, body) = self.buffer.split_at_mut(size_of::<u64>());
        length.copy_from_slice(&(body.len() as u64).to_le_bytes());
        self.socket.write_all(&self.buffer).map_err(|_| self.lost.clone())
    }

    pub fn receive<'c, T: Deserialize<'c>>(&'c mut self) -> Result<T> {
        let Channel { socket, buffer, lost } = self;
        let mut length = [0; size_of::<u64>()];
        socket.read_exact(&mut length).map_err(|_| lost.clone())?;
        buffer.clear();
        let body = socket.take(u64::from_le_bytes(length)).read_to_end(buffer);
        body.ok().and_then(|_| bincode::deserialize(buffer).ok()).ok_or_else(|| lost.clone())
    }
}

/// The leader's channels to its followers, on which every message is a `Result`.
#[derive(Clone, Default)]
pub struct Followers(Arc<Mutex<Vec<Channel>>>);

impl Followers {
    pub fn new(channels: Vec<Channel>) -> Followers {
        Followers(Arc::new(Mutex::new(channels)))
    }

    pub fn count(&self) -> usize {
        lock(&self.0).len()
    }

    /// Sends `message` to every follower, even if sending to one of them fails.
    pub fn broadcast<T: Serialize>(&self, message: Result<T>) -> Result<()> {
        let outcomes = Vec::from_iter(lock(&self.0).iter_mut().map(|each| each.send(&message)));
        outcomes.into_iter().collect()
    }

    /// Waits for a message from each.
    pub fn gather<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        lock(&self.0).iter_mut().map(|each| each.receive::<Result<T>>()?).collect()
    }
}
