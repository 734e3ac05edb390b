//! The conformance suite on every back end that this machine has. `tokwren check` runs the same cases.

use std::{io::Write, ops::ControlFlow};

use tokwren::{Backend, Cpu, Cuda, Error, Wgpu};

fn conforms<B: Backend>(backend: B) {
    let (mut cases, mut failures) = (0, Vec::new());
    tokwren_check::check(&[backend], "", |outcome| {
        cases += 1;
        failures.extend(outcome.error.filter(|_| !outcome.passed).map(|error| format!("{}: {error}", outcome.case)));
        ControlFlow::Continue(())
    });
    assert!(cases > 0 && failures.is_empty(), "{} of {cases} cases failed:\n{}", failures.len(), failures.join("\n"));
}

/// Names a back end that cannot be tested here, or fails if `TOKWREN_REQUIRE` lists it.
fn skip(name: &str, reason: &Error) {
    let required = std::env::var("TOKWREN_REQUIRE").unwrap_or_default();
    assert!(required.split(',').all(|required| required != name), "{name} is required, but: {reason}");
    #[expect(clippy::explicit_write, reason = "the harness hides what a passing test prints with eprintln")]
    writeln!(std::io::stderr(), "skipped {name}: {reason}").unwrap();
}

#[test]
fn cpu() {
    // Three threads split work unevenly, on any machine.
    conforms(Cpu::with_threads(3).unwrap());
}

#[test]
fn cuda() {
    match Cuda::new(0) {
        Ok(cuda) => conforms(cuda),
        Err(error @ (Error::NoDevice(_) | Error::NoCompiler(_))) => skip("cuda", &error),
        Err(error) => panic!("{error}"),
    }
}

/// A software adapter would take many minutes, and is left to `.ci/wgpu`.
#[test]
fn wgpu() {
    match Wgpu::new() {
        Ok(wgpu) => conforms(wgpu),
        Err(error @ Error::NoDevice(_)) => skip("wgpu", &error),
        Err(error) => panic!("{error}"),
    }
}

#[test]
fn a_cuda_kernel_compiles_without_a_device() {
    let mut cuda = match Cuda::compile_only(90) {
        Ok(cuda) => cuda,
        Err(error) => return skip("nvrtc", &error),
    };
    let cases = r#"{"softmax": [{"name": "small", "dtype": "float32", "shape": [2, 8, 1]}]}"#;
    let error = tokwren_check::bench::Case::select(cases, &[], &[]).unwrap()[0].time(&mut cuda).unwrap_err();
    // Nothing is computed, so a benchmark that checks its result must refuse to time it.
    assert!(format!("{error:#}").contains("guard byte"), "{error:#}");
}
