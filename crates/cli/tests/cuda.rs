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
fn the_gpu_check_passes_and_reports_every_goal() {
    let (succeeded, report, errors) = gpu_check(&[]);
    println!("{report}");
    assert!(succeeded && !errors.contains("WARN"), "{errors}");
    assert_eq!(report.matches("\n  ok ").count(), pavio_kernels::check::CHECKS.len() + 1);
    assert_eq!(report.matches(" goal ").count(), 7);
    assert!(report.contains("prefill-rows=128") && report.contains("Every result is right"));

    for (name, num_streams) in [("decode, 1 stream", 1.0), ("decode, 32 streams", 32.0)] {
        let row = report.lines().find_map(|line| line.trim().strip_prefix(name)).unwrap();
        let counts: Vec<f64> = row.split_whitespace().map(|cell| cell.parse().unwrap()).collect();
        let [launches, graphs, _, uploads, _, downloads, downloaded_bytes, _, allocations, _] = counts[..]
        else {
            panic!("{row}")
        };
        assert_eq!([launches, graphs, uploads, downloads, allocations], [2.0, 1.0, 2.0, 1.0, 0.0], "{row}");
        assert_eq!(downloaded_bytes, 4.0 * num_streams, "only token ids come back");
    }
}

#[test]
fn the_gpu_check_refuses_what_it_cannot_check() {
    for (flag, cause) in [
        ("--device=cpu", "pass --device cuda"),
        ("--device=cuda:99", "no cuda:99"),
        ("--cuda-tiles=gemv-warps=3", "[4, 8]"),
    ] {
        let (succeeded, _, errors) = gpu_check(&[flag]);
        assert!(!succeeded && errors.contains(cause), "{errors}");
    }
}
