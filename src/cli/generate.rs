//! `qpwatch generate`: the files that follow from the program itself.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::CommandFactory;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use serde_json::Value;

use crate::bridge;
use model::report::{Event, Report};

/// Write man pages, shell completions, JSON Schemas or the bridge's library
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  qpwatch generate completions bash > ~/.local/share/bash-completion/completions/qpwatch"
)]
pub struct Args {
    #[command(subcommand)]
    what: What,
}

#[derive(clap::Subcommand)]
enum What {
    /// Write a man page for each command
    #[command(after_help = "Example:\n  qpwatch generate man ~/.local/share/man/man1")]
    Man {
        /// Where to write them; created if it is missing
        dir: PathBuf,
    },
    /// Print the completion script for a shell
    #[command(after_help = "Example:\n  source <(qpwatch generate completions bash)")]
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Print the JSON Schema of the report or of an event
    #[command(after_help = "Example:\n  qpwatch generate schema report > report.json")]
    Schema {
        #[arg(ignore_case = true)]
        object: Object,
    },
    /// Write the library that `run` preloads, for a site that sets LD_PRELOAD itself
    #[command(after_help = "Example:\n  qpwatch generate bridge /usr/local/lib/qpwatch/libqpwatch_bridge.so")]
    Bridge {
        /// The file to write
        file: PathBuf,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Object {
    Report,
    Event,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut command = super::Cli::command();
    match args.what {
        What::Man { dir } => std::fs::create_dir_all(&dir)
            .and_then(|()| clap_mangen::generate_to(command, &dir))
            .with_context(|| format!("cannot write man pages to {}", dir.display()))?,
        What::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command, "qpwatch", &mut script);
            super::print(&String::from_utf8(script)?)?;
        }
        // Replaced and not overwritten, since running jobs may have it mapped.
        What::Bridge { file } => sys::file::replace(&file, bridge::library::BYTES, 0o644)?,
        What::Schema { object } => {
            let settings = SchemaSettings::draft2020_12().for_serialize().with_transform(RecursiveTransform(open));
            let schema = match object {
                Object::Report => settings.into_generator().into_root_schema_for::<Report>(),
                Object::Event => settings.into_generator().into_root_schema_for::<Event>(),
            };
            super::print(&(serde_json::to_string_pretty(&schema)? + "\n"))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Turns a closed list of words into examples, so that a later version's new values still validate.
fn open(schema: &mut schemars::Schema) {
    fn words(schema: &Value) -> Option<Vec<Value>> {
        match schema["oneOf"].as_array() {
            Some(choices) => choices.iter().map(words).collect::<Option<Vec<_>>>().map(|words| words.concat()),
            None => schema["enum"].as_array().cloned().or_else(|| Some(vec![schema.get("const")?.clone()])),
        }
    }
    if let Some(words) = words(schema.as_value()).filter(|words| words.iter().all(Value::is_string)) {
        for closed in ["oneOf", "enum", "const"] {
            schema.remove(closed);
        }
        schema.insert("type".into(), "string".into());
        schema.insert("examples".into(), words.into());
    }
}
