//! `pavio gpu-check`, as users run it. These tests need a card, or a simulator of one.

use std::process::Command;

/// Gives the standard output and error, and checks that nothing is left in the work folder.
fn gpu_check(flags: &[&str]) -> (bool, String, String) {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_pavio"));
    command.args(["gpu-check", "--small", "--work-dir"]).arg(folder.path()).args(flags);
    // A setting for the user's own server must not reach the check's.
    let output = command.env("PAVIO_MAX_CONTEXT", "2").output().unwrap();
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.success(), stdout, stderr)
}

#[test]
fn the_gpu_check_prints_only_the_parts_that_it_is_asked_for() {
    let (succeeded, report, errors) = gpu_check(&["--only=Steps,output"]);
    println!("{report}");
    assert!(succeeded && !errors.contains("WARN"), "{errors}");
    let parts = report.split("\n\n").filter_map(|part| part.lines().next()?.split_once(": "));
    assert_eq!(Vec::from_iter(parts.map(|(name, _)| name)), ["output", "steps"]);
    assert!(report.contains("\n  ok ") && report.contains("No result is wrong"));
}

#[test]
fn the_gpu_check_refuses_what_it_cannot_check() {
    for (flag, cause) in [
        ("--device=cpu", "pass --device cuda"),
        ("--device=cuda:99", "no cuda:99"),
        ("--cuda-tiles=gemv-warps=3", "[4, 8]"),
        ("--only=speed", "kernels, output, steps"),
    ] {
        let (succeeded, _, errors) = gpu_check(&[flag]);
        assert!(!succeeded && errors.contains(cause), "{errors}");
    }
}
