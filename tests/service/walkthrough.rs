//! `docs/walkthrough.md`, as a reader would run it.

use std::{env, os::unix::fs::symlink, path::Path, process::Command};

use tempfile::TempDir;

use crate::support::{PARAMS, stdout};

fn blocks(language: &str) -> String {
    let fenced = include_str!("../../docs/walkthrough.md").split("```");
    fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

#[test]
#[ignore = "needs curl and jq"]
fn its_commands_print_what_it_says() {
    let dir = TempDir::new().unwrap();
    std::fs::create_dir_all(&*PARAMS).unwrap();
    symlink(&*PARAMS, dir.path().join("keys")).unwrap();
    let programs = Path::new(env!("CARGO_BIN_EXE_proofd")).parent().unwrap();
    let path = format!("{}:{}", programs.display(), env::var("PATH").unwrap());
    let script = format!("trap 'kill $service 2>/dev/null || true' EXIT\n{}", blocks("sh"));
    let mut shell = Command::new("bash");
    shell.args(["-euo", "pipefail", "-c", &script]).current_dir(&dir);
    let printed = stdout(shell.envs([("PATH", &*path), ("no_proxy", "*")]));
    assert!(printed == blocks("text") && printed.contains("succeeded"), "{printed}");
}
