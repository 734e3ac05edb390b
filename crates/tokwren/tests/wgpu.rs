//! What is particular to the wgpu back end: the caller's device and buffers, the device's limits, and its failures.
#![cfg(feature = "wgpu")]

use std::io::Write;

use pollster::block_on;
use tokwren::{
    Backend, Buffer, Cpu, DType, Download, Error, Result, Weights, Wgpu, Workspace,
    ops::{Embedding, Product, Softmax},
};
use wgpu::{BufferUsages, Limits, util::DeviceExt};

/// A device of the test's own, or `None` if there is no adapter and `TOKWREN_REQUIRE` does not list `wgpu`.
fn open(limit: impl FnOnce(Limits) -> Limits) -> Option<(wgpu::Device, wgpu::Queue)> {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle());
    let adapter = block_on(instance.request_adapter(&Default::default())).inspect_err(|reason| {
        assert!(!std::env::var("TOKWREN_REQUIRE").unwrap_or_default().contains("wgpu"), "{reason}");
        #[expect(clippy::explicit_write, reason = "the harness hides what a passing test prints with eprintln")]
        writeln!(std::io::stderr(), "skipped wgpu: {reason}").unwrap();
    });
    let adapter = adapter.ok()?;
    let descriptor = wgpu::DeviceDescriptor { required_limits: limit(adapter.limits()), ..Default::default() };
    Some(block_on(adapter.request_device(&descriptor)).unwrap())
}

/// A back end with bindings of 16 KiB, whose grids are five workgroups wide.
fn cramped() -> Option<Wgpu> {
    let (device, queue) = open(|limits| Limits {
        max_storage_buffer_binding_size: 16 << 10,
        max_compute_workgroups_per_dimension: 5,
        ..limits
    })?;
    Some(Wgpu::from_device(device, queue).unwrap())
}

fn fetch<B: Backend>(backend: &B, buffer: &Buffer<B>) -> Result<Vec<f32>> {
    let mut values = vec![0.0; buffer.view().shape().iter().product()];
    backend.read(buffer.view(), &mut values).map(|()| values)
}

fn softmax(wgpu: &Wgpu, x: &mut Buffer<Wgpu>) -> Result<()> {
    let op = Softmax::in_place(x.view_mut(), 0);
    let mut workspace = Workspace::new(wgpu, &[op.need()])?;
    wgpu.softmax(op, &mut workspace)
}

#[test]
fn ops_work_on_the_callers_buffers_in_the_order_of_the_queue() -> Result<()> {
    let Some((device, queue)) = open(|limits| limits) else { return Ok(()) };
    let wgpu = Wgpu::from_device(device.clone(), queue.clone())?;
    let buffer = |bytes, usage| {
        device.create_buffer_init(&wgpu::util::BufferInitDescriptor { label: None, contents: &vec![0; bytes], usage })
    };
    let theirs = buffer(32, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST);
    let mut x = wgpu.import(&theirs, DType::F32, &[5])?;
    queue.write_buffer(&theirs, 4, &f32::NEG_INFINITY.to_le_bytes());
    softmax(&wgpu, &mut x)?;
    assert_eq!(fetch(&wgpu, &x)?, [0.25, 0.0, 0.25, 0.25, 0.25]);

    let refusal = |buffer, len| wgpu.import(&buffer, DType::F32, &[len]).err().unwrap().to_string();
    assert!(refusal(theirs, 9).contains("needs 36"));
    assert!(refusal(buffer(20, BufferUsages::STORAGE), 5).contains("multiple of 32"));
    assert!(refusal(buffer(32, BufferUsages::UNIFORM), 5).contains("STORAGE"));
    let unreadable = wgpu.import(&buffer(32, BufferUsages::STORAGE), DType::F32, &[8])?;
    assert!(fetch(&wgpu, &unreadable).unwrap_err().to_string().contains("COPY_SRC"));
    Ok(())
}

/// Expert products of small whole numbers, with plain and packed weights.
fn expert_products<B: Backend>(backend: &B, shape @ [experts, rows, columns]: [usize; 3]) -> Result<Vec<f32>> {
    let count = experts * rows * columns;
    let numbers = |len: usize| (0..len).map(|index| (index * index % 7) as f32 - 3.0).collect::<Vec<_>>();
    let blocks: Vec<_> = (0..count / 2).map(|index| (index * index % 251) as u8).collect();
    let scales: Vec<_> = (0..count / 32).map(|index| 127 + (index % 3) as u8).collect();
    let plain = Buffer::from_slice(backend, &numbers(count), &shape)?;
    let ids = Buffer::from_slice(backend, &[experts as i32 - 1, -1, 0], &[1, 3])?;
    let x = Buffer::from_slice(backend, &numbers(columns), &[1, columns])?;
    let bias = Buffer::from_slice(backend, &numbers(experts * rows), &[experts, rows])?;
    let mut out = Buffer::zeros(backend, DType::F32, &[1, 3, rows])?;
    for weights in [Weights::borrow(plain.view())?, Weights::from_mxfp4(backend, &shape, &blocks, &scales)?] {
        let op = Product::experts(x.view(), &weights, ids.view(), out.view_mut()).bias(bias.view()).accumulate();
        let mut workspace = Workspace::new(backend, &[op.need()])?;
        backend.product(op, &mut workspace)?;
    }
    fetch(backend, &out)
}

#[test]
fn weights_larger_than_a_binding_are_split() -> Result<()> {
    let Some(wgpu) = cramped() else { return Ok(()) };
    // Several experts to a binding, and several bindings to an expert.
    for shape in [[40, 8, 128], [3, 75, 512]] {
        let (actual, expected) = (expert_products(&wgpu, shape)?, expert_products(&Cpu::with_threads(1)?, shape)?);
        assert!(actual.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 0.25), "{actual:?} are not {expected:?}");
    }
    Ok(())
}

#[test]
fn a_table_larger_than_a_binding_is_split_and_a_long_grid_is_folded() -> Result<()> {
    let Some(wgpu) = cramped() else { return Ok(()) };
    let table = Buffer::from_slice(&wgpu, &(1..=10_000).map(|entry| entry as f32).collect::<Vec<_>>(), &[10_000, 1])?;
    let ids = Buffer::from_slice(&wgpu, &[9999, -1, 0, 10_000, 5000, 7, 8191], &[7])?;
    let mut out = Buffer::from_slice(&wgpu, &[f32::NAN; 7], &[7, 1])?;
    wgpu.embedding(Embedding::new(table.view(), ids.view(), out.view_mut()))?;
    assert_eq!(fetch(&wgpu, &out)?, [10_000.0, 0.0, 1.0, 0.0, 5001.0, 8.0, 8192.0]);
    Ok(())
}

#[test]
fn any_other_tensor_larger_than_a_binding_is_refused() -> Result<()> {
    let Some(wgpu) = cramped() else { return Ok(()) };
    let mut x = Buffer::zeros(&wgpu, DType::F32, &[5000])?;
    let error = softmax(&wgpu, &mut x).unwrap_err();
    assert!(matches!(error, Error::DeviceLimit { bytes: 20_000, most: 16_384, .. }), "{error}");
    assert_eq!(fetch(&wgpu, &x)?, [0.0; 5000]);
    Ok(())
}

#[test]
fn transfers_at_any_byte_spare_their_neighbours() -> Result<()> {
    let Some(wgpu) = cramped() else { return Ok(()) };
    let (mut memory, mut expected) = (Buffer::zeros(&wgpu, DType::U8, &[96])?, [0u8; 96]);
    let mut download = Download::new(&wgpu, 96)?;
    for (first, len) in (0..4).flat_map(|first| [0, 1, 2, 7, 37].map(|len| (first, len))) {
        let (bytes, to) = (Vec::from_iter((0..len).map(|index| (3 * index + len + first) as u8)), 45 + 2 * first);
        let (mut low, high) = memory.view_mut().split(0, to)?;
        wgpu.write(&bytes, low.reborrow().narrow(0, first..first + len)?)?;
        wgpu.copy(low.view().narrow(0, first..first + len)?, high.narrow(0, 0..len)?)?;
        [first, to].into_iter().for_each(|place| expected[place..][..len].copy_from_slice(&bytes));

        let mut actual = [0; 96];
        download.start(memory.view().narrow(0, 0..1)?)?;
        download.start(memory.view().narrow(0, first..96)?)?;
        download.wait(&mut actual[first..])?;
        wgpu.read(memory.view().narrow(0, 0..first)?, &mut actual[..first])?;
        assert_eq!(actual, expected);
    }
    Ok(())
}

#[test]
fn a_device_that_is_too_small_or_lost_or_another_is_an_error() -> Result<()> {
    let Some((device, queue)) = open(|_| Limits::default()) else { return Ok(()) };
    assert!(Wgpu::from_device(device, queue).err().unwrap().to_string().contains("max_compute_workgroup_storage_size"));

    let (Some((device, queue)), Some(other)) = (open(|limits| limits), cramped()) else { return Ok(()) };
    let wgpu = Wgpu::from_device(device.clone(), queue)?;
    let mut x = Buffer::zeros(&wgpu, DType::F32, &[4])?;
    assert!(softmax(&other, &mut x).unwrap_err().to_string().contains("not of this wgpu back end"));
    device.destroy();
    for result in [softmax(&wgpu, &mut x), fetch(&wgpu, &x).map(drop), wgpu.synchronize()] {
        assert_eq!(result.unwrap_err().to_string(), "the wgpu device was lost");
    }
    Ok(())
}
