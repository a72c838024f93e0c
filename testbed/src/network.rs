//! Hosts on a network of their own: a namespace for each, and one for the switch that joins them.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::{free_port, run};

pub struct Network {
    name: String,
    hosts: usize,
}

fn ip(arguments: &str) -> Result<()> {
    run(Command::new("ip").args(arguments.split(' '))).map(drop)
}

impl Network {
    pub fn provide() -> Result<PathBuf> {
        if ip("-Version").is_err() {
            run(Command::new("sh")
                .args(["-c", "apt-get update -q && apt-get install -qy iproute2"]))
            .context("install iproute2")?;
        }
        Network::new(1).context("network namespaces need Linux, and root")?;
        Ok("ip".into())
    }

    pub fn new(hosts: usize) -> Result<Network> {
        let network =
            Network { name: format!("flowc-{}-{}", std::process::id(), free_port()), hosts };
        let name = &network.name;
        ip(&format!("netns add {name}"))?;
        ip(&format!("-n {name} link add switch up type bridge"))?;
        for host in 0..hosts {
            let (own, address) = (format!("{name}-{host}"), Network::address(host));
            ip(&format!("netns add {own}"))?;
            ip(&format!("-n {name} link add port{host} type veth peer name wire netns {own}"))?;
            ip(&format!("-n {name} link set port{host} master switch up"))?;
            ip(&format!("-n {own} address add {address}/24 dev wire"))?;
            ip(&format!("-n {own} link set wire up"))?;
        }
        Ok(network)
    }

    pub fn address(host: usize) -> String {
        format!("10.0.0.{}", host + 1)
    }

    /// A command that runs `program` on `host`.
    pub fn command(&self, host: usize, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &format!("{}-{host}", self.name)]).arg(program);
        command
    }

    /// While a host is cut off, its packets are lost without a word to either end.
    pub fn set_cut(&self, host: usize, is_cut: bool) -> Result<()> {
        let master = if is_cut { "nomaster" } else { "master switch" };
        ip(&format!("-n {} link set port{host} {master}", self.name))
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let hosts = (0..self.hosts).map(|host| format!("{}-{host}", self.name));
        hosts.chain([self.name.clone()]).for_each(|name| drop(ip(&format!("netns delete {name}"))));
    }
}
