//! candle's tensors as tokwren's views, without copying. Metal buffers are not supported.

use anyhow::{Result, bail, ensure};
#[cfg(feature = "cuda")]
use candle_core::cuda::{
    CudaStorage,
    cudarc::driver::{DevicePtr, DevicePtrMut},
};
use candle_core::{DType, Device, Storage, StorageRef, Tensor, WithDType, op::BackpropOp};
use half::{bf16, f16};
use tokwren::{Backend, Cpu, View, ViewMut};

/// Evaluates `$body` with `$T` as the element type of a dtype, and pairs it with tokwren's name for that.
macro_rules! by_dtype {
    ($dtype:expr, $T:ident => $body:expr) => {
        // candle's ids are u32, which have the bits of i32.
        by_dtype!($dtype, $T => $body; F32 f32 F32, F16 f16 F16, BF16 bf16 BF16, U32 u32 I32, I32 i32 I32)
    };
    ($dtype:expr, $T:ident => $body:expr; $($theirs:ident $element:ident $ours:ident),+) => {
        match $dtype {
            $(DType::$theirs => {
                type $T = $element;
                ($body, tokwren::DType::$ours)
            })+
            other => bail!("tokwren has no op on {other:?}"),
        }
    };
}

/// A candle device, and the back end that works in its memory and in the order of its ops.
pub struct Bridge<B> {
    pub backend: B,
    pub device: Device,
}

/// A view that keeps candle from writing its storage.
pub struct Input<'a, B>(View<'a, B>, #[expect(dead_code, reason = "it is a lock")] StorageRef<'a>);

impl<B> Input<'_, B> {
    pub fn view(&self) -> View<'_, B> {
        self.0
    }
}

/// New storage, which becomes a tensor once it is written.
pub struct Output<B: 'static>(ViewMut<'static, B>, Storage);

impl<B: Backend> Output<B> {
    pub fn view_mut(&mut self) -> ViewMut<'_, B> {
        self.0.reborrow()
    }

    pub fn finish(self) -> Tensor {
        Tensor::from_storage(self.1, self.0.shape(), BackpropOp::none(), false)
    }
}

impl Bridge<Cpu> {
    pub fn cpu() -> Result<Self> {
        Ok(Self { backend: Cpu::new()?, device: Device::Cpu })
    }
}

#[cfg(feature = "cuda")]
impl Bridge<tokwren::Cuda> {
    /// A GPU with one stream. That of `Device::new_cuda` works too, but is another one on each thread.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        let device = Device::new_cuda_with_stream(ordinal)?;
        let stream = device.as_cuda_device()?.cuda_stream().cu_stream();
        // SAFETY: the stream is of the primary context, and the device that owns it is dropped after the back end.
        Ok(Self { backend: unsafe { tokwren::Cuda::from_stream(ordinal, stream.expose_provenance())? }, device })
    }
}

impl<B: Backend> Bridge<B> {
    /// A tensor where it lies, with its offset and strides.
    pub fn input<'a>(&self, tensor: &'a Tensor) -> Result<Input<'a, B>> {
        ensure!(tensor.device().same_device(&self.device), "{tensor:?} is not on {:?}", self.device);
        let (storage, layout) = tensor.storage_and_layout();
        let (base, dtype) = by_dtype!(tensor.dtype(), T => match &*storage {
            Storage::Cpu(cpu) => cpu.as_slice::<T>()?.as_ptr().expose_provenance(),
            #[cfg(feature = "cuda")]
            Storage::Cuda(cuda) => cuda.as_cuda_slice::<T>()?.device_ptr(&cuda.device.cuda_stream()).0 as usize,
            _ => bail!("{:?} is not supported", self.device),
        });
        let address = base + layout.start_offset() * dtype.size();
        // SAFETY: the layout lies within the locked storage. On CUDA, later writes and frees queue behind our ops.
        Ok(Input(unsafe { View::from_raw(address, dtype, layout.dims(), layout.stride())? }, storage))
    }

    pub fn output(&self, shape: &[usize], dtype: DType) -> Result<Output<B>> {
        let count = shape.iter().product();
        let ((address, storage), dtype) = by_dtype!(dtype, T => match &self.device {
            Device::Cpu => {
                let mut values = vec![T::default(); count];
                (values.as_mut_ptr().expose_provenance(), Storage::Cpu(T::to_cpu_storage_owned(values)))
            }
            #[cfg(feature = "cuda")]
            Device::Cuda(cuda) => {
                let mut values = cuda.alloc_zeros::<T>(count)?;
                let address = values.device_ptr_mut(&cuda.cuda_stream()).0 as usize;
                (address, Storage::Cuda(CudaStorage::wrap_cuda_slice(values, cuda.clone())))
            }
            _ => bail!("{:?} is not supported", self.device),
        });
        // SAFETY: the storage is new and that large, and nothing else reaches it until the view is given up.
        Ok(Output(unsafe { ViewMut::from_raw(address, dtype, &[count], &[1])? }.reshape(shape)?, storage))
    }
}
