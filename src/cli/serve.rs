//! `landlord serve`: runs the pooler in the foreground.

use super::{ConfigPath, Outcome};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    config: ConfigPath,
}

pub(super) fn run(args: Args) -> Outcome {
    Err(format!("cannot serve {} yet", args.config.path.display()).into())
}
