//! `proofd setup`, with a development key behind a gateway on loopback.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use toml::{Table, Value};

use crate::{
    fetch::{FILES, Folder},
    gateway::{Conduct, Gateway},
    support::{Server, exits, sample, stdout},
};

fn setup(folder: &Folder, gateway: &Gateway, flags: &str) -> Command {
    let trial = "--kind=window_post --sector-size=2KiB --dev-params --manifest=manifest.json";
    let mut command = folder.command(&format!("setup --config=proofd.toml {trial} {flags}"));
    command.env("PROOFD_GATEWAY", &gateway.url);
    command
}

/// The lines of a recipe from `first` to the next empty one.
fn block(recipe: &str, first: &str) -> Table {
    recipe[recipe.find(first).unwrap()..].split("\n\n").next().unwrap().parse().unwrap()
}

#[test]
fn it_goes_on_after_a_cut_and_leaves_settings_that_prove_with_the_derived_key() {
    let (folder, gateway) = (Folder::new(), Gateway::sound(&FILES));
    let path = folder.0.path().join("proofd.toml");
    let cutting = Gateway::start(&FILES, |_, turn| Conduct {
        refuses: (turn > 3).then_some("403 Forbidden"),
        ..Conduct::default()
    });
    assert!(exits(5, &mut setup(&folder, &cutting, "--for=curio")).contains("[3/6]"));
    assert!(!path.exists());

    let recipe = stdout(&mut setup(&folder, &gateway, "--for=curio --memory-limit=2GiB"));
    assert!(recipe.contains("accepted it, with the derived key"), "{recipe}");
    let cuzk = block(&recipe, "[Cuzk]");
    assert_eq!(cuzk["Cuzk"].to_string(), r#"{ Address = "127.0.0.1:9820", MaxPending = 0 }"#);
    assert!(recipe.contains("has not set up: PoRep, SnapDeals, WinningPoSt"), "{recipe}");
    let settings: Table = fs::read_to_string(&path).unwrap().parse().unwrap();
    assert_eq!(settings["memory_limit"], Value::from("2GiB"));
    assert_eq!(settings["grpc_listen"], cuzk["Cuzk"]["Address"]);
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);

    assert!(fs::read_to_string(&path).unwrap().starts_with("# The settings of"));

    // A trial's settings must not pass into a real set-up.
    let real = "setup --config=proofd.toml --for=curio --sector-size=2KiB --gateway";
    let said = exits(2, folder.command(real).arg(&gateway.url));
    assert!(said.contains("delete dev_params and params_dir"), "{said}");

    // A later run keeps the user's lines, and does not fetch a .params file that is not needed.
    let own = "# mine\r\nmemory-limit = \"3GiB\" # small\r\nlisten = \"0.0.0.0:7\"\r\n\r\n\
               [named_tokens.a]\r\ntoken = \"secret\"\r\nrole = \"read\"\r\n";
    fs::write(&path, format!("\u{feff}{own}")).unwrap();
    fs::remove_file(folder.path("params")).unwrap();
    let asked = gateway.asked().len();
    let recipe = stdout(&mut setup(&folder, &gateway, "--for=venus --memory-limit=2GiB"));
    assert_eq!(gateway.asked().len(), asked);
    assert_eq!(block(&recipe, "[[WdPost]]")["WdPost"][0]["Args"][3], "http://127.0.0.1:7".into());
    assert!(recipe.contains("PROOFD_TOKEN") && !recipe.contains("secret"), "{recipe}");
    let text = fs::read_to_string(&path).unwrap();
    assert!(text.starts_with("# mine\nmemory-limit = \"2GiB\" # small\n"), "{text}");

    fs::write(&path, &text[..text.find("[named_tokens").unwrap()]).unwrap();
    let server =
        Server::of(folder.command("serve --config=proofd.toml").env_remove("PROOFD_PARAMS_DIR"));
    server.prove(sample("--kind window_post"));
    assert!(server.prover(0)["resident_keys"].to_string().contains("(derived)"));
}

#[test]
fn it_stops_before_any_download_for_a_disk_a_gpu_or_a_file_that_will_not_do() {
    let (folder, sound) = (Folder::new(), Gateway::sound(&FILES));
    let disk = rustix::fs::statvfs(folder.0.path()).unwrap();
    // The public key alone would fit.
    let claims_size = Some(disk.f_bavail * disk.f_frsize / 3 * 2);
    let large = Gateway::start(&FILES, move |asked, _| Conduct {
        claims_size: claims_size.filter(|_| asked.path.ends_with("params")),
        ..Conduct::default()
    });
    let said = exits(1, &mut setup(&folder, &large, "--for=http"));
    assert!(said.contains("free: make room") && said.contains("--no-derive"), "{said}");
    assert!(!said.contains("[2/6]"), "{said}");

    let said = exits(1, &mut setup(&folder, &sound, "--for=http --backend=cuda --devices=99"));
    assert!(said.contains("error: driver: "), "{said}");
    let mut unwritable = folder.command("setup --for=http --config=none/proofd.toml");
    let said = exits(1, unwritable.env("PROOFD_GATEWAY", &sound.url));
    assert!(said.contains("cannot write") && !said.contains("[1/6]"), "{said}");
    let unlisted = "setup --for=http --config=proofd.toml --manifest=manifest.json";
    assert!(exits(2, &mut folder.command(unlisted)).contains("only with --dev-params"));

    assert!([large, sound].iter().flat_map(Gateway::asked).all(|asked| asked.range == (0..1)));
    assert_eq!(fs::read_dir(&folder.0).unwrap().count(), 1);
}
