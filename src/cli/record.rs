//! `qpwatch record`: a check that saves what it read.

use std::cell::RefCell;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::rc::Rc;

use anyhow::Context;

use super::check::LookArgs;
use crate::recording::Writer;

/// Check this node, and save what was read for `replay`
#[derive(clap::Args)]
#[command(after_help = "Example:\n  qpwatch record -o hang.qpw -i 30")]
pub struct Args {
    /// Where to save the recording
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    look: LookArgs,
}

pub fn run(Args { output, look }: Args) -> anyhow::Result<ExitCode> {
    let cannot_write = || format!("cannot write {}", output.display());
    let writer = Rc::new(RefCell::new(None));
    let report = look.look(look.all, |check| {
        // It names every user's processes, as the socket would not.
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&output);
        writer.replace(Some(Ok(file.and_then(|file| Writer::new(file, &check.rules())).with_context(cannot_write)?)));
        let writer = writer.clone();
        check.tap(move |time, evidence| {
            let written = writer.take().map(|writer: std::io::Result<Writer<File>>| {
                writer.and_then(|mut writer| writer.write(time, evidence).map(|()| writer))
            });
            writer.replace(written);
        });
        Ok(())
    })?;
    let code = super::print_report(&report, look.json, look.all)?;
    writer.take().map(|writer| writer?.finish()).transpose().with_context(cannot_write)?;
    Ok(code)
}
