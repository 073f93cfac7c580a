//! Files and folders that only their owner may use.

use std::{
    fs::{self, DirBuilder, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::Path,
};

/// The bits of a mode that are for the group and for other users.
const OTHERS: u32 = 0o077;
/// Marks a folder that is meant for every user, such as `/tmp`.
const STICKY: u32 = 0o1000;

/// Makes a folder, and any that lead to it, for their owner alone. A folder that exists stays as it is.
pub fn create_dir_all(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

/// Closes a file or a folder to other users, unless it is missing or is meant for all of them.
pub fn restrict(path: &Path) -> io::Result<()> {
    match fs::metadata(path).map(|found| found.permissions().mode()) {
        Ok(mode) if mode & OTHERS != 0 && mode & STICKY == 0 => {
            fs::set_permissions(path, Permissions::from_mode(mode & !OTHERS))
        }
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}
