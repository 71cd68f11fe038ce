//! Mount tables, as `/proc/PID/mountinfo` gives them. Reading one touches no mount.
//!
//! `procfs` refuses a whole table for one path that is not UTF-8, and leaves escapes in the paths.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

const LARGEST_TABLE: u64 = 64 << 20;

pub struct Entry {
    pub id: u32,
    /// `MAJOR:MINOR`.
    pub device: String,
    /// Which directory of the file system is mounted.
    pub root: PathBuf,
    pub point: PathBuf,
    pub fs_type: String,
    pub source: String,
    /// The file system's own, with commas between them.
    options: String,
}

impl Entry {
    pub fn has_option(&self, name: &str) -> bool {
        self.options.split(',').any(|option| option == name)
    }

    /// The value of an option such as `user_id=1001`.
    pub fn numeric_option(&self, name: &str) -> Option<u32> {
        let mut options = self.options.split(',').filter_map(|option| option.split_once('='));
        options.find(|(key, _)| *key == name)?.1.parse().ok()
    }
}

/// The mounts of this process's own namespace.
pub fn own() -> std::io::Result<impl Iterator<Item = Entry>> {
    Ok(parse(File::open("/proc/self/mountinfo")?))
}

/// Passes over a line that is cut.
pub fn parse(table: impl Read) -> impl Iterator<Item = Entry> {
    let lines = BufReader::new(table.take(LARGEST_TABLE)).split(b'\n').map_while(Result::ok);
    lines.filter_map(|line| parse_line(&line))
}

fn parse_line(line: &[u8]) -> Option<Entry> {
    let fields: Vec<_> = line.split(|byte| *byte == b' ').collect();
    let [id, _parent, device, root, point, _mount_options, rest @ ..] = &fields[..] else { return None };
    // Any number of optional fields come before the dash.
    let dash = rest.iter().position(|field| *field == b"-")?;
    let [fs_type, source, options, ..] = &rest[dash + 1..] else { return None };
    let text = |field: &[u8]| String::from_utf8_lossy(field).into_owned();
    Some(Entry {
        id: text(id).parse().ok()?,
        device: text(device),
        root: unescape(root).into(),
        point: unescape(point).into(),
        fs_type: text(fs_type),
        source: text(source),
        options: text(options),
    })
}

/// The kernel writes a space, a tab, a line break and a backslash as three octal digits.
fn unescape(field: &[u8]) -> OsString {
    let mut pieces = field.split(|byte| *byte == b'\\');
    let mut path = pieces.next().unwrap_or_default().to_vec();
    for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
        path.extend(u8::from_str_radix(&String::from_utf8_lossy(digits), 8).iter().chain(rest));
    }
    OsString::from_vec(path)
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    #[test]
    fn a_path_that_is_not_utf8_is_kept_whole_and_hides_no_other_mount() {
        let table = b"9 1 0:52 / /mnt/a\\040\xff rw - tmpfs none rw\n\
            10 1 0:53 /job /sys/fs/cgroup/freezer rw shared:7 - cgroup cgroup rw,freezer\n";
        let mounts: Vec<_> = parse(&table[..]).collect();
        assert_eq!(mounts[0].point.as_os_str().as_bytes(), b"/mnt/a \xff");
        assert_eq!((mounts[1].fs_type.as_str(), mounts[1].root.to_str()), ("cgroup", Some("/job")));
        assert!(mounts[1].has_option("freezer") && !mounts[0].has_option("freezer"));
    }
}
