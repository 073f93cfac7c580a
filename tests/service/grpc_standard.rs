//! gRPC's health and reflection, which need no token.

use tonic::Code;

use crate::{
    grpc::start,
    grpc_client::Wire,
    support::{PARAMS, until},
};

const ENGINE: &str = "cuzk.v1.ProvingEngine";

#[test]
fn health_follows_readiness_until_the_stop() {
    const CHECK: &str = "grpc.health.v1.Health/Check";
    const SERVING: u64 = 1;
    const NOT_SERVING: u64 = 2;
    let (mut server, client, _dir) = start(&PARAMS, &["--token=secret", "--grpc-insecure=false"]);
    let about = |name: &str| Wire::default().with(1, name);
    let check = || ["", ENGINE].map(|name| client.call(CHECK, &about(name)).number(1));
    let pause = |method| {
        server.call(method, "/provers/0/pause", &[("Authorization", "Bearer secret")], &[])
    };
    until(|| server.is_ready());
    let mut watch = client.stream("grpc.health.v1.Health/Watch", &about("")).map(|m| m.number(1));
    assert_eq!((watch.next(), check()), (Some(SERVING), [SERVING; 2]));
    pause("PUT");
    assert_eq!((watch.next(), check()), (Some(NOT_SERVING), [NOT_SERVING; 2]));
    pause("DELETE");
    assert_eq!(watch.next(), Some(SERVING));

    client.refuses(CHECK, &about("other"), Code::NotFound, ENGINE);
    client.refuses(CHECK, &about(&"a".repeat(5000)), Code::OutOfRange, "too large");
    client.refuses("GetStatus", &Wire::default(), Code::Unauthenticated, "unauthorized");

    server.signal("TERM");
    assert_eq!(Vec::from_iter(watch), [NOT_SERVING]);
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn reflection_lists_the_services_and_gives_their_schema() {
    let (_server, client, _dir) = start(&PARAMS, &["--token=secret", "--grpc-insecure=false"]);
    for version in ["v1", "v1alpha"] {
        let own = format!("grpc.reflection.{version}.ServerReflection");
        let ask = |field, text: &str| {
            client.call(&format!("{own}/ServerReflectionInfo"), &Wire::default().with(field, text))
        };
        let names = ask(7, "").get(6).all(1).into_iter().map(|service| service.text(1));
        assert_eq!(Vec::from_iter(names), [ENGINE, "grpc.health.v1.Health", &own]);

        let file = ask(4, ENGINE).get(4).get(1);
        let methods = Vec::from_iter(file.get(6).all(2).iter().map(|method| method.text(1)));
        assert!(methods.len() == 8 && methods.contains(&"Prove".into()), "{methods:?}");
    }
}
