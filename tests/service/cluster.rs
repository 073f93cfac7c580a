//! A PostgreSQL server of a test's own, on a unix socket. Its programs must be on `PATH`.

use std::{
    fs,
    os::unix::{fs::chown, process::CommandExt},
    path::Path,
    process::Command,
};

use tempfile::TempDir;

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;

pub struct Cluster(pub TempDir);

pub fn url_of(socket_dir: &Path) -> String {
    format!("postgres:///postgres?user=proofd&host={}", socket_dir.display())
}

impl Cluster {
    pub fn start() -> Self {
        let cluster = Self(TempDir::new().unwrap());
        let dir = cluster.0.path();
        if rustix::process::geteuid().is_root() {
            chown(dir, Some(NOBODY), None).unwrap();
        }
        cluster.run("initdb", &["--no-sync", "--no-locale", "-Atrust", "-Uproofd", "-EUTF8"]);
        let settings =
            format!("listen_addresses = ''\nunix_socket_directories = '{}'", dir.display());
        fs::write(dir.join("data/postgresql.auto.conf"), settings).unwrap();
        cluster.run("pg_ctl", &["start", "-l", "log"]);
        cluster
    }

    pub fn url(&self) -> String {
        url_of(self.0.path())
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        if rustix::process::geteuid().is_root() {
            command.uid(NOBODY);
        }
        command.current_dir(&self.0).env("PGDATA", "data");
        command
    }

    pub fn run(&self, program: &str, arguments: &[&str]) -> String {
        let output = self.command(program).args(arguments).output();
        let output = output.unwrap_or_else(|error| panic!("{program} is not on PATH: {error}"));
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn sql(&self, statement: &str) -> String {
        self.run("psql", &["-XAt", &self.url(), "-c", statement]).trim().into()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = self.command("pg_ctl").args(["stop", "-mimmediate"]).output();
    }
}
