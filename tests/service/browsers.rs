//! Calls that a browser makes for a page of another site.

use crate::support::{Answer, Server, sample};

#[test]
fn a_page_of_another_site_changes_nothing() {
    let server = Server::start(&[]);
    let request = sample("--kind window_post").to_string();
    let foreign: [&[(&str, &str)]; 4] = [
        &[("Origin", "http://page.example"), ("Sec-Fetch-Site", "cross-site")],
        &[("Origin", "http://127.0.0.1:1"), ("Sec-Fetch-Site", "same-site")],
        &[("Origin", "http://page.example")],
        &[("Origin", "null")],
    ];
    for headers in foreign {
        assert_eq!(server.post_with(headers, "{}").refusal(), (403, "forbidden"));
        for method in ["PUT", "DELETE"] {
            assert_eq!(server.call(method, "/sealing/pause", headers, &[]).status(), 403);
        }
        // A link from another site still leads to the page.
        assert_eq!(server.call("GET", "/", headers, &[]).status(), 200);
    }
    let status = server.get("/status").body;
    assert!(status["sealing_paused"] == false && status["denials"][0]["reason"] == "cross_site");

    // As /docs posts it.
    let own = [("Origin", &*server.url), ("Sec-Fetch-Site", "same-origin")];
    assert_eq!(server.post_with(&own, &request).status, 202);
}

#[test]
fn with_no_token_only_this_machines_names_are_answered() {
    let ask = |server: &Server, host: &str| {
        let headers = [("Host", host), ("Authorization", "Bearer sesame")];
        Answer::from(server.call("GET", "/proofs", &headers, &[]))
    };
    let open = Server::start(&[]);
    let refused = ask(&open, "page.example:9830");
    assert_eq!(refused.refusal(), (403, "forbidden"));
    assert!(refused.body["detail"].as_str().unwrap().contains("--allow-unauthenticated"));
    for host in ["localhost:9830", "127.0.0.1:1", "[::1]"] {
        assert_eq!(ask(&open, host).status, 200);
    }
    for flag in ["--token=sesame", "--allow-unauthenticated"] {
        assert_eq!(ask(&Server::start(&[flag]), "page.example:9830").status, 200);
    }
}
