//! Reading files within a limit, and replacing them whole.

use std::fs::{File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, ensure};

/// The text of a file that a person saved, of at most `limit` bytes. `-` is standard input.
pub fn read_text(path: &Path, limit: u64) -> anyhow::Result<String> {
    let unreadable = || format!("cannot read {}", path.display());
    let too_large = || format!("{} is larger than the limit of {} KiB", path.display(), limit >> 10);
    let input: Box<dyn Read> = if path == Path::new("-") {
        Box::new(std::io::stdin())
    } else {
        let file = File::open(path).with_context(unreadable)?;
        ensure!(file.metadata().with_context(unreadable)?.len() <= limit, too_large());
        Box::new(file)
    };
    // A pipe or a device has no size, and a file can grow.
    let mut bytes = Vec::new();
    input.take(limit + 1).read_to_end(&mut bytes).with_context(unreadable)?;
    ensure!(bytes.len() as u64 <= limit, too_large());
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// Replaces a file so that a reader sees the old content or the new, never a part.
///
/// One cause always gives the same error. That is why the draft is opened and written here: tempfile would add its
/// random name to the message.
pub fn replace(path: &Path, content: &[u8], mode: u32) -> anyhow::Result<()> {
    let write = || -> std::io::Result<()> {
        let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let create = |draft: &Path| File::options().write(true).create_new(true).mode(0o600).open(draft);
        let draft = tempfile::Builder::new().prefix(".qpwatch").make_in(dir, create)?;
        draft.as_file().write_all(content)?;
        draft.as_file().set_permissions(Permissions::from_mode(mode))?;
        draft.persist(path)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_replacement_gives_the_same_error_each_time() {
        let error = || format!("{:#}", replace(Path::new("/nonexistent/file"), b"", 0o600).unwrap_err());
        assert_eq!(error(), error());
    }

    #[test]
    fn a_file_is_refused_by_its_size_before_it_is_read() {
        // Sparse, and more than any memory holds.
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(1 << 40).unwrap();
        let error = read_text(file.path(), (1 << 40) - 1).unwrap_err();
        assert!(error.to_string().contains("larger than the limit"), "{error}");
    }
}
