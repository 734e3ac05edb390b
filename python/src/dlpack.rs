//! DLPack's C exchange API, through which PyTorch describes a tensor and its stream without running any Python.

use std::{ffi::c_void, mem::MaybeUninit, ptr};

use pyo3::{
    exceptions::PyImportError,
    ffi::{self, PyObject},
    prelude::*,
    sync::PyOnceLock,
    types::{PyCapsule, PyType},
};
use tokwren::DType;

pub const CPU: i32 = 1;
pub const CUDA: i32 = 2;

/// `DLTensor`, with its device and dtype spelt out.
#[repr(C)]
pub struct Description {
    pub data: *mut c_void,
    pub device_type: i32,
    pub device_id: i32,
    pub rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    pub shape: *const usize,
    pub strides: *const usize,
    pub byte_offset: u64,
}

impl Description {
    /// With `only_bits`, int64 passes for uint64, of which PyTorch supports little.
    pub fn dtype(&self, only_bits: bool) -> Option<DType> {
        Some(match (self.code, self.bits, self.lanes) {
            (0, 32, 1) => DType::I32,
            (0, 64, 1) if only_bits => DType::U64,
            (1, 8, 1) => DType::U8,
            (1, 64, 1) => DType::U64,
            (2, 16, 1) => DType::F16,
            (2, 32, 1) => DType::F32,
            (4, 16, 1) => DType::BF16,
            (10, 8, 1) => DType::E4M3,
            (12, 8, 1) => DType::E5M2,
            _ => return None,
        })
    }
}

/// `DLPackExchangeAPI`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Table {
    version: [u32; 2],
    /// The older table, and three functions that pass ownership.
    _unused: [usize; 4],
    describe: Option<unsafe extern "C" fn(*mut PyObject, *mut Description) -> i32>,
    current_stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> i32,
}

/// The API of `torch.Tensor`.
pub struct Exchange {
    class: Py<PyType>,
    describe: unsafe extern "C" fn(*mut PyObject, *mut Description) -> i32,
    current_stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> i32,
}

impl Exchange {
    pub fn get(py: Python) -> PyResult<&'static Self> {
        static EXCHANGE: PyOnceLock<Exchange> = PyOnceLock::new();
        EXCHANGE.get_or_try_init(py, || {
            let class = py.import("torch")?.getattr("Tensor")?.cast_into::<PyType>()?;
            let capsule = class.getattr("__dlpack_c_exchange_api__")?.cast_into::<PyCapsule>()?;
            // SAFETY: a capsule of this name holds a table that never changes, and no version has a shorter one.
            match unsafe { capsule.pointer_checked(Some(c"dlpack_exchange_api"))?.cast().read() } {
                Table { version: [1, _], describe: Some(describe), current_stream, .. } => {
                    Ok(Self { class: class.unbind(), describe, current_stream })
                }
                _ => Err(PyImportError::new_err("this PyTorch does not offer version 1 of DLPack's exchange API")),
            }
        })
    }

    /// `None` if `object` is not a tensor. The shape and strides last until Python next runs.
    pub fn describe(&self, object: &Bound<PyAny>) -> PyResult<Option<Description>> {
        // SAFETY: both objects are alive. Unlike `isinstance`, this never runs the metaclass's code.
        if unsafe { ffi::PyObject_TypeCheck(object.as_ptr(), self.class.as_ptr().cast()) } == 0 {
            return Ok(None);
        }
        let mut description = MaybeUninit::uninit();
        // SAFETY: the object is a tensor, and the function fills the description unless it raises an exception.
        unsafe {
            match (self.describe)(object.as_ptr(), description.as_mut_ptr()) {
                0 => Ok(Some(description.assume_init())),
                _ => Err(PyErr::fetch(object.py())),
            }
        }
    }

    /// The `CUstream` that is current for this thread on a CUDA device.
    pub fn current_stream(&self, py: Python, ordinal: usize) -> PyResult<usize> {
        let mut stream = ptr::null_mut();
        // SAFETY: the result goes to a valid place.
        match unsafe { (self.current_stream)(CUDA, ordinal as i32, &mut stream) } {
            0 => Ok(stream.expose_provenance()),
            _ => Err(PyErr::fetch(py)),
        }
    }
}
