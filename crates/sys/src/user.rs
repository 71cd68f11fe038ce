//! Accounts, by name or number.

use anyhow::Context;
use nix::unistd::User;

/// The uid that this process acts as.
pub fn own_uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// The uid of a user given by name or number. May wait for the site's directory service.
pub fn uid_of(user: &str) -> anyhow::Result<u32> {
    if let Ok(uid) = user.parse() {
        return Ok(uid);
    }
    let account = User::from_name(user).with_context(|| format!("cannot look up user {user:?}"))?;
    Ok(account.with_context(|| format!("there is no user {user:?}"))?.uid.as_raw())
}

/// The gid of a group given by name or number. May wait for the site's directory service.
pub fn gid_of(group: &str) -> anyhow::Result<u32> {
    if let Ok(gid) = group.parse() {
        return Ok(gid);
    }
    let found = nix::unistd::Group::from_name(group).with_context(|| format!("cannot look up group {group:?}"))?;
    Ok(found.with_context(|| format!("there is no group {group:?}"))?.gid.as_raw())
}
