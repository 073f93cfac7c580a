//! A gateway on loopback that misbehaves as it is told to.

use std::{
    collections::HashMap,
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    ops::Range,
    sync::Arc,
    thread,
};

use parking_lot::Mutex;

#[derive(Clone, Copy, Default)]
pub struct Conduct {
    pub ignores_range: bool,
    /// With `ignores_range`: only the closing connection tells the size.
    pub hides_size: bool,
    /// It sends this many bytes of the body, and no more.
    pub stops_after: Option<usize>,
    /// Having stopped, it waits for the client to hang up.
    pub stalls: bool,
    pub corrupts: bool,
    pub claims_size: Option<u64>,
    /// A status line and headers, in place of the file.
    pub refuses: Option<&'static str>,
}

#[derive(Clone)]
pub struct Asked {
    pub path: String,
    pub range: Range<usize>,
}

pub type Files = HashMap<String, Vec<u8>>;

pub struct Gateway {
    pub url: String,
    asked: Arc<Mutex<Vec<Asked>>>,
}

fn read_request(stream: &TcpStream) -> Option<Asked> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let range = head.iter().find_map(|line| line.strip_prefix("range: bytes="))?;
    let (first, last) = range.split_once('-')?;
    let range = first.parse().ok()?..last.parse().map_or(usize::MAX, |last: usize| last + 1);
    Some(Asked { path: head[0].split(' ').nth(1)?.into(), range })
}

fn answer(
    mut stream: TcpStream,
    file: Option<&Vec<u8>>,
    range: Range<usize>,
    conduct: Conduct,
) -> io::Result<()> {
    let (Some(file), None) = (file, conduct.refuses) else {
        let head = conduct.refuses.unwrap_or("404 Not Found");
        return write!(stream, "HTTP/1.1 {head}\r\nConnection: close\r\nContent-Length: 0\r\n\r\n");
    };
    let size = conduct.claims_size.unwrap_or(file.len() as u64);
    let (first, end) = if conduct.ignores_range {
        (0, file.len())
    } else {
        (range.start, range.end.min(file.len()))
    };
    let head = match conduct {
        Conduct { hides_size: true, .. } => "200 OK".into(),
        Conduct { ignores_range: true, .. } => format!("200 OK\r\nContent-Length: {size}"),
        _ => format!(
            "206 Partial Content\r\nContent-Range: bytes {first}-{}/{size}\r\nContent-Length: {}",
            end - 1,
            end - first
        ),
    };
    let mut body = file[first..end].to_vec();
    body[0] ^= u8::from(conduct.corrupts);
    body.truncate(conduct.stops_after.unwrap_or(usize::MAX));
    stream.write_all(
        &[format!("HTTP/1.1 {head}\r\nConnection: close\r\n\r\n").into(), body].concat(),
    )?;
    if conduct.stalls {
        stream.read_to_end(&mut Vec::new())?;
    }
    Ok(())
}

impl Gateway {
    /// Each file is at `/ipfs/` and its name. `script` is given a request, and how many of those
    /// before it were for the same file. Requests for a size alone are not counted.
    pub fn start(
        files: &Files,
        script: impl Fn(&Asked, usize) -> Conduct + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/ipfs/", listener.local_addr().unwrap());
        let asked = Arc::new(Mutex::new(Vec::<Asked>::new()));
        let shared = Arc::new((files.clone(), script, asked.clone()));
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let shared = shared.clone();
                thread::spawn(move || {
                    let ((files, script, asked), request) = (&*shared, read_request(&stream)?);
                    let mut asked = asked.lock();
                    let same = |other: &&Asked| other.path == request.path && other.range != (0..1);
                    let turn = asked.iter().filter(same).count();
                    asked.push(request.clone());
                    drop(asked);
                    let file = files.get(request.path.strip_prefix("/ipfs/")?);
                    let conduct = script(&request, turn);
                    answer(stream, file, request.range, conduct).ok()
                });
            }
        });
        Self { url, asked }
    }

    pub fn sound(files: &Files) -> Self {
        Self::start(files, |_, _| Conduct::default())
    }

    pub fn asked(&self) -> Vec<Asked> {
        self.asked.lock().clone()
    }
}
