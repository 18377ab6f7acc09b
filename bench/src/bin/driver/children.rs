//! What following a child costs, beside the plain call and two other ways to see into one.

use anyhow::Result;
use lastwords_bench::stack;

use crate::{
    Options,
    contest::{Entrant, added, compete, method, share, times},
    load::Load,
    process::installed,
    report::{row, table},
};

pub fn run(options: &Options) -> Result<()> {
    if !installed(Load::Wrk.program()) {
        return Ok(());
    }
    let rounds = options.rounds(6);
    table(
        "CPU, a request with children",
        &format!(
            "{} All run under `run`, traced. A child is pending once, and carries the current span. The last two \
             ratios are of what each adds to the plain call.",
            method(rounds)
        ),
        &format!(
            "children | {} | to plain | target | to await-tree | target | to async-backtrace | target",
            stack::CHILD_KINDS.join(" | ")
        ),
    );
    for (name, path) in [
        ("10 spawned", "/spawn/10"),
        ("10,000 spawned", "/spawn/10000"),
        ("10 followed", "/follow/10"),
        ("10,000 followed", "/follow/10000"),
    ] {
        if !name.contains(&options.only) {
            continue;
        }
        let entrant = |kind| Entrant::traced(stack::TRACED, 1.0, &[(stack::CHILD_KIND, kind)]);
        let [ours, plain, tree, backtrace] = stack::CHILD_KINDS.map(entrant);
        let (mut ours, mut plain, mut tree, mut backtrace) = (ours?, plain?, tree?, backtrace?);
        compete(vec![&mut ours, &mut plain, &mut tree, &mut backtrace], Load::Few, path, rounds)?;
        row!(
            "{name} | {} | {} | {} | {}",
            times(&[&ours, &plain, &tree, &backtrace]),
            share(&ours, &plain, 1.15),
            added(&ours, &tree, &plain, 0.5),
            added(&ours, &backtrace, &plain, 0.5)
        );
    }
    Ok(())
}
