//! What each command's help ends with.

pub const PROOFD: &str = "\
Examples:
  proofd demo
  proofd setup --for curio
  proofd serve --config proofd.toml
  proofd status
  proofd prove c1.json

Exit codes:
  1  any other failure          5  the service or gateway is unavailable
  2  a wrong flag or setting    6  the token is refused
  3  a wrong input              7  the job failed or was cancelled
  4  a missing or wrong key";

pub const SETUP: &str = "\
Examples:
  proofd setup --for curio
  proofd setup --for lotus --kind window_post,winning_post --sector-size 64GiB
  proofd setup --for http --params-dir /mnt/keys --devices 1";

pub const JOBS: &str = "\
Examples:
  proofd jobs --status failed
  proofd jobs --miner-id f01234 --sector-number 7 --json";

pub const CANCEL: &str = "\
Examples:
  proofd cancel 6f1c2d3e-8a4b-4c5d-9e6f-7a8b9c0d1e2f
  proofd cancel --miner-id f01234 --kind porep --status queued";

pub const SERVE: &str = "\
Examples:
  proofd serve
  proofd serve --config proofd.toml --devices 0,1
  proofd serve --dev-params --params-dir keys --backend cpu";

pub const PROVE: &str = "\
Examples:
  proofd prove request.json
  proofd prove c1.json --url http://prover:9830
  proofd prove commit1-output.json --miner-id f01234
  proofd sample --kind winning_post | proofd prove --json";

pub const PAUSE: &str = "\
Examples:
  proofd pause sealing
  proofd pause prover 1 --url http://prover:9830
  proofd resume prover 1";

pub const LOTUS_WORKER: &str = "\
Examples, with MINER_API_INFO set:
  proofd lotus-worker
  proofd lotus-worker --windowpost --winningpost --sealing=false
  proofd lotus-worker --listen 10.0.0.7:3456 --url http://prover:9830 --max-tasks 64";

pub const PROCESSOR: &str = "\
Examples, which damocles runs with tasks on standard input:
  proofd processor c2
  proofd processor window_post --url http://prover:9830";

pub const FETCH: &str = "\
Examples:
  proofd params fetch --sector-size 32GiB
  proofd params fetch --kind window_post,winning_post --sector-size 64GiB
  proofd params fetch --sector-size 2KiB --gateway http://mirror:8080/ipfs/";

pub const LIST: &str = "\
Examples:
  proofd params list
  proofd params list --sector-size 32GiB --json";

pub const VERIFY: &str = "\
Examples:
  proofd params verify
  proofd params verify --kind porep --sector-size 32GiB";

pub const GENERATE: &str = "\
Examples:
  proofd params generate --kind winning_post --params-dir keys
  proofd params generate --kind porep --sector-size 32GiB --derived --params-dir keys";

pub const DERIVE: &str = "\
Examples:
  proofd params derive --sector-size 32GiB";

pub const DOCTOR: &str = "\
Examples:
  proofd doctor
  proofd doctor --config proofd.toml --prove
  proofd doctor --config proofd.toml --kind porep --sector-size 64GiB --json";

pub const SAMPLE: &str = "\
Examples:
  proofd sample --kind porep --sector-size 32GiB --seed 7 > request.json
  proofd sample --kind porep --empty
  proofd sample --kind window_post --sectors 5";

pub const BENCH: &str = "\
Examples:
  proofd bench --kind window_post --concurrency 1,2,4
  proofd bench --sector-size 32GiB --also winning_post:1s,window_post:20s
  proofd bench --sector-size 32GiB --empty
  proofd bench c1.json --url http://127.0.0.1:9830 --count 20";

pub const TIMELINE: &str = "\
Examples:
  proofd timeline --last 90s
  proofd timeline proofd.log --svg waterfall.svg";

pub const COMPLETIONS: &str = "\
Examples:
  proofd completions bash > ~/.local/share/bash-completion/completions/proofd
  proofd completions fish > ~/.config/fish/completions/proofd.fish";

#[cfg(test)]
mod tests {
    use clap::{Command, CommandFactory};

    use crate::cli::Cli;

    fn examples(command: &Command) -> Vec<String> {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        let own = help.lines().filter(|line| line.starts_with("  proofd")).map(Into::into);
        own.chain(command.get_subcommands().flat_map(examples)).collect()
    }

    #[test]
    fn every_example_parses() {
        let examples = examples(&Cli::command());
        assert!(examples.len() > 25);
        for words in examples.iter().flat_map(|line| line.split('>').next().unwrap().split('|')) {
            let parsed = Cli::command().try_get_matches_from(words.split_whitespace());
            parsed.unwrap_or_else(|error| panic!("{words}: {error}"));
        }
    }
}
