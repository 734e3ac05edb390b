//! Opens a Vulkan device on a queue that cannot draw, where wgpu would take the one that can.
//!
//! On a queue that draws, NVIDIA's driver gives a core only about 48 KiB of workgroup memory, for all its workgroups
//! together. Kernels on matrices then run one workgroup at a time, and nothing hides their waits.

use ash::vk::QueueFlags;
use wgpu::hal::{api::Vulkan, vulkan::CreateDeviceCallbackArgs};

/// `None` if the adapter has no such queue, or cannot be opened on it.
pub fn open(adapter: &wgpu::Adapter, descriptor: &wgpu::DeviceDescriptor) -> Option<(wgpu::Device, wgpu::Queue)> {
    // SAFETY: the adapter is only asked and opened, and nothing of it is destroyed.
    let vulkan = unsafe { adapter.as_hal::<Vulkan>() }?;
    let family = compute_family(&vulkan)?;
    let choose_family =
        Box::new(|args: CreateDeviceCallbackArgs| args.queue_create_infos[0].queue_family_index = family);
    let wgpu::DeviceDescriptor { required_features, required_limits, memory_hints, .. } = descriptor;
    // SAFETY: the features and limits are the adapter's own, and so is the family. The device never leaves this back
    // end, which only computes and copies.
    let opened =
        unsafe { vulkan.open_with_callback(*required_features, required_limits, memory_hints, Some(choose_family)) };
    // SAFETY: it was opened on this adapter, with these features.
    unsafe { adapter.create_device_from_hal(opened.ok()?, descriptor) }.ok()
}

fn compute_family(adapter: &wgpu::hal::vulkan::Adapter) -> Option<u32> {
    let instance = adapter.shared_instance().raw_instance();
    // SAFETY: the physical device is of this instance.
    let families = unsafe { instance.get_physical_device_queue_family_properties(adapter.raw_physical_device()) };
    let only_computes =
        |flags: QueueFlags| flags.contains(QueueFlags::COMPUTE) && !flags.contains(QueueFlags::GRAPHICS);
    let index = families.iter().position(|family| only_computes(family.queue_flags))?;
    Some(index as u32)
}
