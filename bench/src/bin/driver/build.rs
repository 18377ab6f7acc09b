//! A clean build of the layer alone.

use std::{process::Command, time::Instant};

use anyhow::Result;

use crate::{
    Options,
    process::output,
    report::{row, table},
};

pub fn run(options: &Options) -> Result<()> {
    table(
        "A clean build of the layer alone",
        "`cargo build -p lastwords --no-default-features` into an empty folder, with the sources already downloaded.",
        "profile | units compiled | seconds",
    );
    let cargo = |action| {
        let mut cargo = Command::new("cargo");
        cargo.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/..")).arg(action);
        cargo
    };
    output(&mut cargo("fetch"))?;
    for profile in options.size(&["dev", "release"][..], &["dev"]) {
        let folder = tempfile::tempdir()?;
        let mut build = cargo("build");
        build.args([
            "-p",
            "lastwords",
            "--no-default-features",
            "--message-format=json",
            "--profile",
            profile,
        ]);
        let began = Instant::now();
        let units =
            output(build.arg("--target-dir").arg(folder.path()))?.matches("compiler-artifact").count();
        row!("{profile} | {units} | {:.1}", began.elapsed().as_secs_f64());
    }
    Ok(())
}
