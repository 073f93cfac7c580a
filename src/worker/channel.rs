//! Sends messages and open files over a Unix socket. Each message is a 32-bit length, which the files
//! travel with, and then bincode.

use std::{
    fs::File,
    io::{self, IoSlice, IoSliceMut, Read, Write},
    mem::MaybeUninit,
    os::{fd::BorrowedFd, unix::net::UnixStream},
};

use anyhow::{Result, ensure};
use rustix::{
    cmsg_space,
    io::retry_on_intr,
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
    },
};
use serde::{Serialize, de::DeserializeOwned};

use crate::backend::MAX_BATCH;

const SPACE: usize = cmsg_space!(ScmRights(MAX_BATCH));

pub fn send(mut socket: &UnixStream, message: &impl Serialize, files: &[BorrowedFd]) -> Result<()> {
    let (body, mut space) = (bincode::serialize(message)?, [MaybeUninit::uninit(); SPACE]);
    let (length, mut control) =
        ((body.len() as u32).to_le_bytes(), SendAncillaryBuffer::new(&mut space));
    ensure!(
        files.is_empty() || control.push(SendAncillaryMessage::ScmRights(files)),
        "too many files"
    );
    let sent = retry_on_intr(|| {
        sendmsg(socket, &[IoSlice::new(&length)], &mut control, SendFlags::NOSIGNAL)
    })?;
    Ok(socket.write_all(&[&length[sent..], &body].concat())?)
}

/// Receives the next message and its files, or `None` once the other end has closed.
pub fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> Result<Option<(T, Vec<File>)>> {
    let (mut length, mut space) = ([0; 4], [MaybeUninit::uninit(); SPACE]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let first = || {
        recvmsg(socket, &mut [IoSliceMut::new(&mut length)], &mut control, RecvFlags::CMSG_CLOEXEC)
    };
    let received = retry_on_intr(first).map_err(io::Error::from)?.bytes;
    if received == 0 {
        return Ok(None);
    }
    let files = control.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(files) => Some(files.map(File::from)),
        _ => None,
    });
    let files = files.flatten().collect();
    socket.read_exact(&mut length[received..])?;
    let mut body = vec![0; u32::from_le_bytes(length) as usize];
    socket.read_exact(&mut body)?;
    Ok(Some((bincode::deserialize(&body)?, files)))
}
