//! What no working device does by itself, and what shows only from inside.

use std::io::Write;

use super::{device::Subgroup, *};

const ABANDONED: &str = "the GPU abandoned a submission";

/// `None` if there is no adapter, unless `TOKWREN_REQUIRE` lists `wgpu`.
fn gpu() -> Option<Gpu> {
    let opened = open_any();
    if let Err(reason) = &opened {
        assert!(!std::env::var("TOKWREN_REQUIRE").unwrap_or_default().contains("wgpu"), "{reason}");
        // The harness hides what a passing test prints with eprintln.
        writeln!(std::io::stderr(), "skipped wgpu: {reason}").unwrap();
    }
    opened.ok()
}

#[track_caller]
fn assert_abandoned(result: Result<()>) {
    let error = result.unwrap_err();
    assert!(error.to_string().contains(ABANDONED), "{error}");
}

#[test]
fn after_an_abandoned_submission_no_read_gives_a_result() -> Result<()> {
    let Some(gpu) = gpu() else { return Ok(()) };
    let runtime = Runtime::new(gpu)?;
    let (_memory, address) = runtime.allocate(2 * WORD)?;
    runtime.upload(&[7; WORD], address)?;
    let mut earlier = runtime.staging(WORD)?;
    earlier.request(address, WORD)?;

    // What wgpu makes of a command buffer that fails on Metal: it ends with no error, and has done nothing.
    runtime.queue.submit(runtime.gpu().device.create_command_encoder(&Default::default()).finish())?;
    runtime.copy(address, address + WORD, WORD)?;

    let mut word = [0; WORD];
    assert_abandoned(runtime.read(address, &mut word));
    assert_eq!(word, [0; WORD]);
    assert_abandoned(runtime.synchronize());
    earlier.wait(&mut word)?;
    assert_eq!(word, [7; WORD]);
    Ok(())
}

#[test]
fn subgroups_are_kept_if_shuffles_reach_the_right_threads_and_given_up_if_not() -> Result<()> {
    let Some(gpu) = gpu() else { return Ok(()) };
    let mut device = Device::query(&gpu.device)?;
    let Some(real) = device.subgroup else { return Ok(()) };
    let same = Gpu::new(gpu.device.clone(), gpu.queue.clone())?;
    assert!(Runtime::new(same)?.device.subgroup.is_some());

    // Threads that seem to share a subgroup then do not.
    device.subgroup = Some(Subgroup { least: 2 * real.most, most: 2 * real.most });
    assert!(Runtime::with_limits(gpu, device)?.device.subgroup.is_none());
    Ok(())
}

#[test]
fn matrices_are_kept_if_they_multiply_rightly_and_given_up_if_they_do_not_compile() -> Result<()> {
    let Some(gpu) = gpu() else { return Ok(()) };
    let mut device = Device::query(&gpu.device)?;
    if device.matrices.is_none() {
        assert!(!std::env::var("TOKWREN_REQUIRE").unwrap_or_default().contains("matrices"), "the adapter has none");
        return Ok(());
    }
    let same = Gpu::new(gpu.device.clone(), gpu.queue.clone())?;
    assert_eq!(Runtime::new(same)?.device.matrices, device.matrices);

    // The probe's array of sums is then empty, which WGSL does not allow.
    device.matrices = device.matrices.map(|matrices| Matrices { subgroups: 0, ..matrices });
    assert_eq!(Runtime::with_limits(gpu, device)?.device.matrices, None);
    Ok(())
}

#[test]
fn a_dispatch_that_is_cut_runs_every_workgroup_whether_recorded_or_not() -> Result<()> {
    /// Many workgroups, which do not fill the grid's last row.
    const BYTES: usize = 101 * 4096 + 40;
    /// The first submissions then take one workgroup each.
    const VAST_DEPTH: usize = 1 << 20;
    let Some(gpu) = gpu() else { return Ok(()) };
    let runtime = Runtime::new(gpu)?;
    let (_from_memory, from) = runtime.allocate(BYTES)?;
    let (_to_memory, to) = runtime.allocate(BYTES)?;
    let copy = |depth| {
        let kernels = copy::kernels(&runtime.device, from, to, BYTES)?;
        runtime.launch(kernels.into_iter().map(|kernel| kernel.depth(depth)).collect())
    };
    let mut step = runtime.record(|| copy(2 * VAST_DEPTH))?;
    for round in 0..4 {
        let expected: Vec<_> = (0..BYTES).map(|index| (index % 251 + round) as u8).collect();
        runtime.upload(&expected, from)?;
        if round == 0 {
            copy(VAST_DEPTH)?;
        } else {
            runtime.replay(&mut step)?;
        }
        let mut actual = vec![0; BYTES];
        runtime.read(to, &mut actual)?;
        assert!(actual == expected, "round {round}");
    }
    Ok(())
}
