//! What a provider's own software needs, to use the service that has been set up.

use std::{env, path::Path};

use anyhow::Result;
use clap::ValueEnum;
use toml_edit::Value;

use super::{
    file::Draft,
    unit::{GRPC_SOCKET, HTTP_SOCKET, Unit},
};
use crate::filecoin::Kind;

pub const GRPC_ADDRESS: &str = "127.0.0.1:9820";
const HTTP_ADDRESS: &str = "127.0.0.1:9830";

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Software {
    Curio,
    Lotus,
    Venus,
    /// A program of your own, which calls the HTTP API
    Http,
}

pub struct Installation<'a> {
    pub settings: &'a Path,
    pub draft: &'a Draft,
    /// The systemd unit that runs the service, whose sockets then have the addresses.
    pub unit: Option<&'a Unit>,
}

impl Installation<'_> {
    /// The address at which a program on this machine reaches one of the service's listeners.
    fn address(&self, setting: &str, socket: &str, default: &str) -> String {
        let in_file =
            || self.draft.text(setting).filter(|it| !it.starts_with("systemd:")).map(Into::into);
        let given: Option<String> = self.unit.map_or_else(in_file, |unit| unit.address(socket));
        let address = given.as_deref().unwrap_or(default);
        address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")
    }

    fn url(&self) -> String {
        let scheme = if self.draft.has("tls_cert") { "https" } else { "http" };
        format!("{scheme}://{}", self.address("listen", HTTP_SOCKET, HTTP_ADDRESS))
    }

    fn has_tokens(&self) -> bool {
        self.draft.has("token") || self.draft.has("named_tokens")
    }
}

fn curio(kinds: &[Kind], service: &Installation) -> String {
    let address = Value::from(service.address("grpc_listen", GRPC_SOCKET, GRPC_ADDRESS));
    let mut recipe = format!(
        "\
Add this to the configuration of the Curio node on this machine, and restart the node:

[Cuzk]
Address = {address}
MaxPending = 0

That node then sends every proof here, its WindowPoSts and WinningPoSts too. With a limit in
MaxPending, waiting PoReps could keep a PoSt from starting. Before Curio 1.28.3, make PoSts on
a node that does not seal."
    );
    let lacking = Kind::value_variants().iter().filter(|kind| !kinds.contains(kind));
    let lacking: Vec<_> = lacking.map(Kind::to_string).collect();
    if !lacking.is_empty() {
        recipe += &format!(
            "\n\nThis run has not set up: {}. Keep those tasks off that node, or they wait for a key.",
            lacking.join(", ")
        );
    }
    if service.has_tokens() || service.draft.has("tls_cert") {
        recipe += "\n\nCurio has no token and no TLS, so the settings need `grpc_insecure = true`.";
    }
    recipe
}

fn lotus(kinds: &[Kind], service: &Installation) -> String {
    let has = |kind: Kind| kinds.contains(&kind);
    let [sealing, window, winning] =
        [has(Kind::Porep) || has(Kind::Snap), has(Kind::WindowPost), has(Kind::WinningPost)];
    let url = service.url();
    let worker = match service.unit.is_some() {
        true => format!(
            "\
Put this in /etc/proofd-lotus.toml, which only root should be able to read. The first value is
what `lotus-miner auth api-info --perm admin` prints after the =.

miner_api_info = \"TOKEN:ADDRESS\"
url = \"{url}\"
sealing = {sealing}
windowpost = {window}
winningpost = {winning}

Then start the worker. For a miner on another machine, first give proofd-lotus.socket an
address that the miner can call.

systemctl enable --now proofd-lotus.service"
        ),
        false => format!(
            "\
Then start a worker for the miner. If that is on another machine, add --listen with an address
that it can call.

export $(lotus-miner auth api-info --perm admin)
proofd lotus-worker --url {url} --sealing={sealing} --windowpost={window} --winningpost={winning}"
        ),
    };
    let switches = [(Kind::Porep, "AllowCommit"), (Kind::Snap, "AllowProveReplicaUpdate2")];
    let switches = switches.into_iter().filter(|&(kind, _)| has(kind));
    let storage: String = switches.map(|(_, name)| format!("\n{name} = false")).collect();
    match sealing {
        true => format!(
            "{worker}\n\nSo that the miner leaves sealing's proofs to it, set this in its config.toml:\n\n[Storage]{storage}"
        ),
        false => worker,
    }
}

fn venus(kinds: &[Kind], service: &Installation, program: &Value) -> String {
    let url = Value::from(service.url());
    let chosen = |stages: &[(Kind, &str)], block: &dyn Fn(Kind, &str) -> String| -> String {
        let stages = stages.iter().filter(|(kind, _)| kinds.contains(kind));
        stages.map(|&(kind, name)| block(kind, name)).collect()
    };
    let worker = chosen(
        &[(Kind::Porep, "c2"), (Kind::Snap, "snap_prove"), (Kind::WindowPost, "window_post")],
        &|_, stage| {
            format!(
                "\n\n[[processors.{stage}]]\nbin = {program}\nenvs = {{ PROOFD_URL = {url} }}\nconcurrent = 16"
            )
        },
    );
    let manager = chosen(
        &[(Kind::WindowPost, "WdPost"), (Kind::WinningPost, "WinPost")],
        &|kind, section| {
            let stage = crate::queue::name(kind);
            format!(
                "\n\n[[{section}]]\nBin = {program}\nArgs = [\"processor\", \"{stage}\", \"--url\", {url}]\nConcurrent = 4"
            )
        },
    );
    let parts = [
        ("In damocles-worker's configuration, with no GPU locks for these stages:", worker),
        ("In damocles-manager's ext-prover.cfg, if it runs with --ext-prover:", manager),
    ];
    let parts = parts.into_iter().filter(|(_, blocks)| !blocks.is_empty());
    parts.map(|(title, blocks)| format!("{title}{blocks}")).collect::<Vec<_>>().join("\n\n")
}

fn http(service: &Installation) -> String {
    let url = service.url();
    format!(
        "\
Post a request, and read its job until it has ended. {url}/docs/ describes both.

curl --data-binary @request.json {url}/proofs
curl '{url}/proofs/ID?wait=60'"
    )
}

impl Software {
    pub fn recipe(self, kinds: &[Kind], service: &Installation) -> Result<String> {
        let start = match service.unit.is_some() {
            true => "proofd.service is running, and `proofd status` shows it.".into(),
            false => format!(
                "Start the service:\n\nproofd serve --config {}",
                shlex::try_quote(&service.settings.to_string_lossy())?
            ),
        };
        let own = match self {
            Self::Curio => curio(kinds, service),
            Self::Lotus => lotus(kinds, service),
            Self::Venus => venus(kinds, service, &(&*env::current_exe()?.to_string_lossy()).into()),
            Self::Http => http(service),
        };
        let token = match self {
            _ if !service.has_tokens() => "",
            Self::Curio => "",
            Self::Lotus | Self::Venus => {
                "\n\nThe service has tokens, so give one in PROOFD_TOKEN too."
            }
            Self::Http => {
                "\n\nThe service has tokens, so send one as `Authorization: Bearer TOKEN`."
            }
        };
        Ok(format!("\n{start}\n\n{own}{token}"))
    }
}
