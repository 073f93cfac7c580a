//! A gRPC client that knows no schema, so that the tests state every field's number themselves.

use std::{iter, path::Path};

use prost::{
    bytes::Bytes,
    encoding::{decode_varint, encode_varint},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream},
    runtime::Runtime,
};
use tonic::{Code, Status};
use ureq::http::Request;

/// An encoded message.
#[derive(Clone, Debug, Default)]
pub struct Wire(pub Vec<u8>);

impl Wire {
    pub fn with_number(mut self, field: u64, value: u64) -> Self {
        [field << 3, value].into_iter().for_each(|word| encode_varint(word, &mut self.0));
        self
    }

    pub fn with(mut self, field: u64, bytes: impl AsRef<[u8]>) -> Self {
        let bytes = bytes.as_ref();
        [field << 3 | 2, bytes.len() as u64]
            .into_iter()
            .for_each(|word| encode_varint(word, &mut self.0));
        self.0.extend(bytes);
        self
    }

    /// Each value of a field: a number, or a length and its bytes.
    fn values(&self, field: u64) -> Vec<(u64, Wire)> {
        let (mut rest, mut found) = (&self.0[..], Vec::new());
        while !rest.is_empty() {
            let (key, value) =
                (decode_varint(&mut rest).unwrap(), decode_varint(&mut rest).unwrap());
            let bytes = rest.split_off(..if key & 7 == 2 { value as usize } else { 0 }).unwrap();
            found.extend((key >> 3 == field).then(|| (value, Wire(bytes.into()))));
        }
        found
    }

    pub fn number(&self, field: u64) -> u64 {
        self.values(field).pop().unwrap_or_default().0
    }

    pub fn all(&self, field: u64) -> Vec<Wire> {
        self.values(field).into_iter().map(|(_, bytes)| bytes).collect()
    }

    pub fn get(&self, field: u64) -> Wire {
        self.all(field).pop().unwrap_or_default()
    }

    pub fn text(&self, field: u64) -> String {
        String::from_utf8(self.get(field).0).unwrap()
    }

    pub fn framed(&self) -> Vec<u8> {
        [&[0][..], &(self.0.len() as u32).to_be_bytes(), &self.0].concat()
    }
}

/// One connection for all its calls, as Curio has.
pub struct Client {
    runtime: Runtime,
    calls: h2::client::SendRequest<Bytes>,
    pub token: &'static str,
}

impl Client {
    pub fn unix(path: &Path) -> Self {
        Self::over(UnixStream::connect(path))
    }

    pub fn tcp(address: &str) -> Self {
        Self::over(TcpStream::connect(address))
    }

    fn over<S>(connect: impl Future<Output = std::io::Result<S>>) -> Self
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let runtime = Runtime::new().unwrap();
        let socket = runtime.block_on(connect).unwrap();
        let (calls, connection) = runtime.block_on(h2::client::handshake(socket)).unwrap();
        runtime.spawn(connection);
        Self { runtime, calls, token: "" }
    }

    /// Sends these bytes, and leaves the call open unless it is `whole`. A method with no service
    /// before it is cuzk's.
    pub fn start(
        &self,
        method: &str,
        body: Vec<u8>,
        whole: bool,
    ) -> (h2::client::ResponseFuture, h2::SendStream<Bytes>) {
        let service = if method.contains('/') { "" } else { "cuzk.v1.ProvingEngine/" };
        let mut request = Request::post(format!("http://localhost/{service}{method}"))
            .header("content-type", "application/grpc");
        if !self.token.is_empty() {
            request = request.header("authorization", format!("Bearer {}", self.token));
        }
        let mut calls = self.runtime.block_on(self.calls.clone().ready()).unwrap();
        let (response, mut stream) = calls.send_request(request.body(()).unwrap(), false).unwrap();
        let _ = stream.send_data(body.into(), whole);
        (response, stream)
    }

    pub fn raw(&self, method: &str, body: Vec<u8>) -> Result<Wire, (Code, String)> {
        let (response, _stream) = self.start(method, body, true);
        self.runtime.block_on(async {
            let (head, mut body) = response.await.unwrap().into_parts();
            assert_eq!(head.headers["content-type"], "application/grpc");
            if let Some(status) = Status::from_header_map(&head.headers) {
                return Err((status.code(), status.message().into()));
            }
            let mut bytes = Vec::new();
            while let Some(data) = body.data().await {
                bytes.extend(data.unwrap());
            }
            assert_eq!(body.trailers().await.unwrap().unwrap()["grpc-status"], "0");
            Ok(Wire(bytes.split_off(5)))
        })
    }

    /// The messages of a call that answers with a stream of short ones.
    pub fn stream(&self, method: &str, message: &Wire) -> impl Iterator<Item = Wire> + use<'_> {
        let (response, _stream) = self.start(method, message.framed(), true);
        let mut body = self.runtime.block_on(response).unwrap().into_body();
        iter::from_fn(move || Some(Wire(self.runtime.block_on(body.data())?.unwrap()[5..].into())))
    }

    #[track_caller]
    pub fn call(&self, method: &str, message: &Wire) -> Wire {
        self.raw(method, message.framed()).unwrap()
    }

    #[track_caller]
    pub fn refuses(&self, method: &str, message: &Wire, code: Code, cause: &str) {
        let (found, text) = self.raw(method, message.framed()).unwrap_err();
        assert!(found == code && text.contains(cause), "{found:?}: {text}");
    }
}
